// Overlapping windows, by the scheme that `kernels/windows.py` describes. The macros give the SIZE of
// Z = [design, response], whether it has an INTERCEPT, and TILE_ROWS. Cross-products are upper
// triangles, packed by column. The threads share no memory, and never wait for one another.

#define CELLS (SIZE * (SIZE + 1) / 2)
#define CELL(i, j) ((j) * ((j) + 1) / 2 + (i))
#define COEFS (SIZE - 1)

// Strides are in cells. `weights` may be null.
#define ROWS const double *x, int64 down, int64 across, const double *y, int64 y_step, \
    const double *weights, int64 weight_step
#define STORED(row, j) ((j) == COEFS ? y[(row) * y_step] : x[(row) * down + ((j) - INTERCEPT) * across])
#define ANCHOR(pivot, j) (INTERCEPT && (j) ? STORED(pivot, j) : 0.0)
#define CENTRED(row, pivot, j) (INTERCEPT && !(j) ? 1.0 : STORED(row, j) - ANCHOR(pivot, j))
#define WEIGHT(row) (weights ? weights[(row) * weight_step] : 1.0)
#define EACH(item, count) \
    for (int64 item = (int64)blockIdx.x * blockDim.x + threadIdx.x; item < (count); \
         item += (int64)gridDim.x * blockDim.x)

// Return the position of the last of the sorted `values` that is not above `value`.
__device__ int last_up_to(const int* values, int count, int value) {
    int low = 0, high = count;
    while (high - low > 1) {
        const int middle = low + (high - low) / 2;
        if (values[middle] <= value) low = middle; else high = middle;
    }
    return low;
}

// A thread sums one cell of one tile. Run r has the tiles from before[r], and odd runs go forwards.
extern "C" __global__ void sum_tiles(ROWS, const int* pivots, const int* before, int n_runs, double* table) {
    EACH(item, (int64)before[n_runs] * CELLS) {
        const int tile = item / CELLS, run = last_up_to(before, n_runs, tile);
        int i = item % CELLS, j = 0;
        while (i > j) i -= ++j;
        const int64 pivot = pivots[run], done = (int64)(tile - before[run]) * TILE_ROWS;
        const int64 start = run % 2 ? pivot + done : pivot - done - TILE_ROWS;
        double total = 0.0;
        for (int64 row = start; row < start + TILE_ROWS; row++)
            total += WEIGHT(row) * CENTRED(row, pivot, i) * CENTRED(row, pivot, j);
        table[item] = total;
    }
}

// A thread turns one cell of a run's tiles into running sums, by Kahan's compensated summation.
extern "C" __global__ void scan_tiles(const int* before, int n_runs, double* table) {
    EACH(item, (int64)n_runs * CELLS) {
        const int run = item / CELLS;
        double total = 0.0, lost = 0.0;
        for (int64 tile = before[run]; tile < before[run + 1]; tile++) {
            double* cell = table + tile * CELLS + item % CELLS;
            const double term = *cell - lost, after = total + term;
            lost = (after - total) - term;
            *cell = total = after;
        }
    }
}

// A thread's triangle is in its registers if that is small, and else interleaved with the others'.
#if IN_REGISTERS
#define R(i, j) own[CELL(i, j)]
#define UNROLLED _Pragma("unroll")
#else
#define R(i, j) own[CELL(i, j) * n_threads]
#define UNROLLED _Pragma("unroll 1")
#endif
#define FOR(i, from, to) UNROLLED for (int i = (from); i < (to); i++)
// Multiply the first `count` of `values` by the inverse of R, whose diagonal holds reciprocals.
#define SUBSTITUTE(count) FOR(back, 0, count) { \
    const int last = (count) - 1 - back; \
    values[last] *= R(last, last); \
    FOR(above, 0, last) values[above] -= values[last] * R(above, last); \
}

// A thread has a window. Any of `coef`, `se` and `sums` may be null.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) fit_windows(
    ROWS, const int* pivots, const int* before, int n_runs, const double* table, const int* firsts,
    const int* stops, int count, double most_condition, double most_offset, double* scratch,
    double* coef, double* se, double* sums, bool* doubtful
) {
#if IN_REGISTERS
    double own[CELLS];
#else
    const int64 n_threads = (int64)gridDim.x * blockDim.x;
    double* own = scratch + (int64)blockIdx.x * blockDim.x + threadIdx.x;
#endif
    double values[SIZE], variances[COEFS];
    EACH(number, count) {
        const int first = firsts[number], stop = stops[number];
        if (stop <= first) {
            const double blank = __longlong_as_double(0x7ff8000000000000LL);
            for (int j = 0; coef && j < COEFS; j++) coef[number * COEFS + j] = blank;
            for (int j = 0; se && j < COEFS; j++) se[number * COEFS + j] = blank;
            for (int j = 0; sums && j < 4; j++) sums[number * 4 + j] = blank;
            continue;
        }
        const int bit = first ? 31 - __clz((first - 1) ^ (stop - 1)) : 31;
        const int64 pivot = (stop - 1) >> bit << bit;
        const int forward = last_up_to(pivots, n_runs, pivot);
        const int n_tiles[2] = {(int)(pivot - first) / TILE_ROWS, (int)(stop - pivot) / TILE_ROWS};
        FOR(j, 0, SIZE) FOR(i, 0, j + 1) R(i, j) = 0.0;
        for (int side = 0; side < 2; side++) {
            const int64 whole = (int64)(side ? n_tiles[1] : n_tiles[0]) * TILE_ROWS;
            for (int64 row = side ? pivot + whole : first; row < (side ? stop : pivot - whole); row++) {
                FOR(j, 0, SIZE) values[j] = CENTRED(row, pivot, j);
                FOR(j, 0, SIZE) {
                    const double weighted = WEIGHT(row) * values[j];
                    FOR(i, 0, j + 1) R(i, j) += weighted * values[i];
                }
            }
        }
        for (int side = 0; side < 2; side++) {
            const int64 tiles = side ? n_tiles[1] : n_tiles[0];
            if (!tiles) continue;
            const double* sum = table + (before[forward - 1 + side] + tiles - 1) * CELLS;
            FOR(j, 0, SIZE) FOR(i, 0, j + 1) R(i, j) += sum[CELL(i, j)];
        }

        // Cholesky by columns. `values` solves R'z = e for LINPACK's estimate of the condition.
        const double total_weight = R(0, 0);
        double condition = 0.0, offsets = 0.0, left = 0.0;
        bool sound = true;
        FOR(j, 0, SIZE) {
            const double squares = R(j, j), anchor = ANCHOR(pivot, j);
            double carried = 0.0;
            left = squares;
            FOR(i, 0, j) {
                double value = R(i, j);
                FOR(l, 0, i) value -= R(l, i) * R(l, j);
                R(i, j) = value *= R(i, i);
                left -= value * value;
                carried -= value * values[i];
            }
            sound &= left > LEAST_SQUARE;
            R(j, j) = 1.0 / sqrt(left);
            values[j] = (carried + copysign(sqrt(squares), carried)) * R(j, j);
            condition += values[j] * values[j];
            offsets += anchor * anchor / squares;
        }
        sound &= condition <= most_condition && condition * (1.0 + offsets * total_weight) <= most_offset;
        doubtful[number] = !sound;

        const double rse = sqrt(left / (stop - first - COEFS));
        FOR(j, 0, COEFS) values[j] = R(j, COEFS);
        SUBSTITUTE(COEFS)
        if (sums) {
            double explained = 0.0, residual = CENTRED((int64)stop - 1, pivot, COEFS);
            FOR(j, INTERCEPT, COEFS) explained += R(j, COEFS) * R(j, COEFS);
            FOR(j, 0, COEFS) residual -= CENTRED((int64)stop - 1, pivot, j) * values[j];
            double* out = sums + number * 4;
            out[0] = rse, out[1] = explained, out[2] = left, out[3] = residual;
        }
        if (coef) {
            values[0] += ANCHOR(pivot, COEFS);
            FOR(j, 1, COEFS) values[0] -= ANCHOR(pivot, j) * values[j];
            FOR(j, 0, COEFS) coef[number * COEFS + j] = values[j];
        }
        if (!se) continue;
        FOR(j, 0, COEFS) {
            FOR(i, 0, j + 1) values[i] = i == j;
            SUBSTITUTE(j + 1)
            FOR(i, 1, j + 1) values[0] -= ANCHOR(pivot, i) * values[i];
            variances[j] = 0.0;
            FOR(i, 0, j + 1) variances[i] += values[i] * values[i];
        }
        FOR(j, 0, COEFS) se[number * COEFS + j] = rse * sqrt(variances[j]);
    }
}
