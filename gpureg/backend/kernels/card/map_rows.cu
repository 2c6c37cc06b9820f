// Runs the row function on each row, with products that were made before and stand in `columns`,
// after the spread. If there are `vectors`, it writes the weights and then the responses there.

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
map_rows(const Rows rows, double* vectors, double* row_totals) {
    Totals totals;
    for (int row = blockIdx.x * THREADS + threadIdx.x; row < rows.n_rows; row += gridDim.x * THREADS) {
        double given[1 + N_PRODUCTS];
#pragma unroll
        for (int i = 0; i <= N_PRODUCTS; i++) given[i] = value_or(rows.columns[i], row, 0.0);
        const Weighted weighted = weigh(rows, row, source_of(rows, row), given + 1, given[0], totals);
        if (vectors) vectors[row] = weighted.weight, vectors[(int64)rows.n_rows + row] = weighted.response;
    }
    totals.write(row_totals);
}
