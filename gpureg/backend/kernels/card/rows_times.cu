// Writes (Z - centre) times `matrix`, as n_outputs x n_rows. A block is one warp, and a lane has a row.

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
rows_times(const Rows rows, int n_outputs, double* out) {
    __shared__ Table table;
    __shared__ Tile tile;
    fill_table(table, rows, false);
    Totals totals;
    const int i = threadIdx.x;
    for (int first = blockIdx.x * ROWS; first < rows.n_rows; first += gridDim.x * ROWS) {
        fetch(tile, table, rows, first, rows.n_rows);
        wait_for_tile();
        const Weighted row = weigh_tile(tile, table, rows, first, rows.n_rows, totals);
        for (int output = 0; output < n_outputs && first + i < rows.n_rows; output += 4) {
            double sums[4] = {};
#pragma unroll 2
            for (int j = 0; j < rows.width; j++) {
                const double value = centred(tile, table, row, i, j);
                for (int next = 0; next < 4; next++)
                    if (output + next < n_outputs) sums[next] += value * rows.matrix[j * n_outputs + output + next];
            }
            for (int next = 0; next < 4; next++)
                if (output + next < n_outputs) out[(int64)(output + next) * rows.n_rows + first + i] = sums[next];
        }
        __syncthreads();
    }
}
