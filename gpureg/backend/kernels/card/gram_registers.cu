// Cross-products of up to 64 columns, straight from registers.
//
// In Z'Z, the A and B operands of the tensor cores are the same register: a lane holds column
// 8t + g of row 4s + k. A warp takes STEPS steps of four rows at a time, and its first lanes each
// run the row function for one of those rows. With WHITENED, the rows are first multiplied by
// `matrix`, whose last column gives the row function its product.

constexpr int ROWS = 4 * STEPS, N_DOTS = WHITENED ? 2 : N_PRODUCTS;

// What the lanes of a warp tell one another about their rows.
struct Exchange {
    int sources[ROWS];
    double roots[ROWS], responses[ROWS], marks[ROWS], dots[at_least_one(N_DOTS)][8][ROWS + 4];
};

// The whitened rows come out of the cores as C, which has two neighbouring rows in each lane.
__device__ inline int row_of(int step, int k) {
    return WHITENED ? step / 2 * 8 + 2 * k + step % 2 : 4 * step + k;
}

__device__ inline int64 load_cell(const Column& column, int source) {
    return column.address ? load(cell_address(column, source), stored_kind(column)) : 0;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
gram_registers(const Rows rows, const int* starts, double* parts, double* row_totals) {
    __shared__ Table table;
    __shared__ Exchange exchanges[WARPS];
#if WHITENED
    __shared__ double matrix[PADDED][PADDED + 4];
    for (int cell = threadIdx.x; cell < PADDED * PADDED; cell += THREADS) {
        const int i = cell / PADDED, j = cell % PADDED;
        matrix[i][j] = i < rows.width - 1 && j < rows.width ? rows.matrix[i * rows.width + j] : 0.0;
    }
#endif
    fill_table(table, rows, !WHITENED);
    Exchange& exchange = exchanges[threadIdx.x / 32];
    const int lane = threadIdx.x % 32, g = lane / 4, k = lane % 4;
    const int team = blockIdx.x * WARPS + threadIdx.x / 32;
    Cores cores;
    Totals totals;

    for (Segment segment = next_segment(rows, starts, team, gridDim.x * WARPS, ROWS, -1); segment.step;
         segment = next_segment(rows, starts, team, gridDim.x * WARPS, ROWS, segment.end)) {
        int first = segment.first;
        do {
            const bool is_first = first == segment.first;
            double sums[PART_CELLS / 64][2] = {};
            for (int left = rows.run; left && first < segment.end; left--, first += segment.step) {
                // Past the end, the last row is read again with the weight 0.
                const int row = row_at(rows, min(first + lane % ROWS, segment.end - 1));
                const int source = source_of(rows, row);
                if (lane < ROWS) exchange.sources[lane] = source;
                __syncwarp();

                double z[STEPS][TILES] = {};
#if WHITENED
#pragma unroll 2
                for (int j = k; j < PADDED; j += 4) {
                    const Column column = table.columns[j];
#pragma unroll
                    for (int s = 0; s < STEPS; s += 2) {
                        const int64 bits = load_cell(column, exchange.sources[4 * s + g]);
                        const double value = decode(bits, stored_kind(column)) - table.row_centre[j];
#pragma unroll
                        for (int t = 0; t < TILES; t++) cores.multiply(matrix[j][8 * t + g], value, z[s][t], z[s + 1][t]);
                    }
                }
#pragma unroll
                for (int s = 0; s < STEPS; s++) {
                    const bool is_product = 8 * (TILES - 1) + g == rows.width - 1;
                    const double last = z[s][TILES - 1];
                    double squares = is_product ? 0.0 : last * last;
#pragma unroll
                    for (int t = 0; t < TILES - 1; t++) squares += z[s][t] * z[s][t];
                    exchange.dots[0][g][row_of(s, k)] = is_product ? last : 0.0;
                    exchange.dots[1][g][row_of(s, k)] = squares;
                }
#else
                int64 bits[STEPS][TILES];
#pragma unroll
                for (int t = 0; t < TILES; t++)
#pragma unroll
                    for (int s = 0; s < STEPS; s++) bits[s][t] = load_cell(table.columns[8 * t + g], exchange.sources[4 * s + k]);
#pragma unroll
                for (int s = 0; s < STEPS; s++) {
                    double dots[at_least_one(N_DOTS)] = {};
#pragma unroll
                    for (int t = 0; t < TILES; t++) {
                        z[s][t] = decode(bits[s][t], stored_kind(table.columns[8 * t + g]));
                        for (int v = 0; v < N_DOTS; v++)
                            dots[v] += (z[s][t] - table.row_centre[8 * t + g]) * table.vectors[v][8 * t + g];
                    }
                    for (int v = 0; v < N_DOTS; v++) exchange.dots[v][g][4 * s + k] = dots[v];
                }
#endif
                if (N_DOTS) __syncwarp();

                if (lane < ROWS) {
                    double dots[N_DOTS + 2] = {};
                    for (int v = 0; v < N_DOTS; v++)
                        for (int other = 0; other < 8; other++) dots[v] += exchange.dots[v][other][lane];
                    Weighted weighted = {};
                    if (first + lane < segment.end) weighted = weigh(rows, row, source, dots, dots[1], totals);
                    exchange.roots[lane] = weighted.weight == 1.0 ? 1.0 : sqrt(weighted.weight);
                    exchange.responses[lane] = weighted.response;
                    exchange.marks[lane] = weighted.mark;
                }
                __syncwarp();

#pragma unroll
                for (int s = 0; s < STEPS; s++) {
                    const int own = row_of(s, k);
#pragma unroll
                    for (int t = 0; t < TILES; t++) {
                        const int kind = WHITENED || t < TILES - 2 ? NONE : table.columns[8 * t + g].kind;
                        if (kind == RESPONSE) z[s][t] = exchange.responses[own];
                        z[s][t] = (z[s][t] - (WHITENED ? 0.0 : table.centre[8 * t + g])) * exchange.roots[own];
                        if (kind == MARK) z[s][t] = exchange.marks[own];
                    }
#pragma unroll
                    for (int across = 0; across < TILES; across++)
#pragma unroll
                        for (int down = 0; down <= across; down += 2) {
                            double(*sum)[2] = sums + across * (across + 1) / 2 + down;
                            if (down == across) cores.multiply(z[s][down], z[s][across], sum[0][0], sum[0][1]);
                            else multiply_pair(cores, z[s][down], z[s][down + 1], z[s][across], sum[0], sum[1]);
                        }
                }
            }
            // Short runs keep the rounding error of a long sum near one unit.
            double* part = parts + (int64)segment.slot * PART_CELLS + 2 * lane;
#pragma unroll
            for (int tile = 0; tile < PART_CELLS / 64; tile++)
                for (int half = 0; half < 2; half++) add_to(part + 64 * tile + half, sums[tile][half], is_first);
        } while (first < segment.end);
    }
    totals.write(row_totals);
}
