// The sums of the weighted rows by their codes. A thread block is one warp, and a lane sums a column.
//
// With few groups, each warp has a table in shared memory, which it adds to its own table in
// `parts` from time to time. With many, the rows come sorted, each warp takes a span of them, and it
// adds its part of a group to the slot `warp + group`. `parts` must start as zeros.

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
group_sums(const Rows rows, int n_columns, double* parts, double* row_totals) {
    __shared__ Table table;
    __shared__ Tile tile;
    __shared__ Weighted weighted[ROWS];
    __shared__ int codes[ROWS + 1];
    extern __shared__ double recent[];
    fill_table(table, rows, true);
    Totals totals;
    const bool is_sorted = rows.order;
    const int n_cells = is_sorted ? 0 : rows.n_groups * n_columns;
    double* part = parts + (int64)blockIdx.x * (is_sorted ? n_columns : n_cells);
    double* sums = is_sorted ? part : recent;
    const int end = is_sorted ? min(((int)blockIdx.x + 1) * rows.span, rows.n_rows) : rows.n_rows;
    const int step = is_sorted ? ROWS : gridDim.x * ROWS;
    if (threadIdx.x == 0) codes[ROWS] = -1;

    for (int first = blockIdx.x * (is_sorted ? rows.span : ROWS); first < end;) {
        for (int cell = threadIdx.x; cell < n_cells; cell += THREADS) recent[cell] = 0.0;
        for (int left = rows.run; left && first < end; left--, first += step) {
            fetch(tile, table, rows, first, end);
            const int position = first + threadIdx.x;
            codes[threadIdx.x] = position < end ? code_of(rows.codes, row_at(rows, position), rows.n_groups) : rows.n_groups;
            wait_for_tile();
            weighted[threadIdx.x] = weigh_tile(tile, table, rows, first, end, totals);
            __syncthreads();
            for (int j = threadIdx.x; j < n_columns; j += THREADS) {
                double sum = 0.0;
#pragma unroll 4
                for (int i = 0; i < ROWS; i++) {
                    sum += weighted[i].weight * centred(tile, table, weighted[i], i, j);
                    if (codes[i + 1] == codes[i]) continue;
                    if (codes[i] < rows.n_groups) sums[(int64)codes[i] * n_columns + j] += sum;
                    sum = 0.0;
                }
            }
            __syncthreads();
        }
        for (int cell = threadIdx.x; cell < n_cells; cell += THREADS) part[cell] += recent[cell];
    }
    totals.write(row_totals);
}
