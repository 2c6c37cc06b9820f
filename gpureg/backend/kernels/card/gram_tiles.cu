// Cross-products of up to 128 columns, through tiles in shared memory.
//
// The next tile is on its way while this one is multiplied. With CORES, each warp has 32 x 32
// cells of the upper triangle. Otherwise each thread has 4 x 4, multiplied in the type REAL, which
// suits cards whose float64 is slow.

#if CORES

constexpr int LANES = 1, PITCH = (PADDED + 31) / 32 * 32 + 4;

struct Sums {
    Cores cores;
    double cells[4][4][2];
    int top, left;

    __device__ Sums() : cells{}, top(threadIdx.x / 32), left(0) {
        while (top > left) top -= ++left;
    }
    __device__ bool is_used(int down, int across) const {
        return 4 * top + down <= 4 * left + across && 4 * left + across < TILES;
    }
    __device__ void add(const REAL (*z)[PITCH]) {
        const int g = threadIdx.x % 32 / 4;
#pragma unroll 1
        for (int i = threadIdx.x % 4; i < ROWS; i += 4) {
            double a[4];
#pragma unroll
            for (int down = 0; down < 4; down++) a[down] = z[i][32 * top + 8 * down + g];
#pragma unroll
            for (int across = 0; across < 4; across++) {
                const double b = z[i][32 * left + 8 * across + g];
#pragma unroll
                for (int down = 0; down < 4; down += 2)
                    if (is_used(down, across))
                        multiply_pair(cores, a[down], a[down + 1], b, cells[down][across], cells[down + 1][across]);
            }
        }
    }
    __device__ void flush(double* part, bool is_first) {
        // Each column of tiles is one longer than the last.
        part += part_cell(32 * top, 32 * left) + threadIdx.x % 32 * 2;
#pragma unroll
        for (int across = 0; across < 4; part += 64 * (4 * left + ++across))
#pragma unroll
            for (int down = 0; down < 4; down++)
                for (int half = 0; half < 2; half++) {
                    if (is_used(down, across)) add_to(part + 64 * down + half, cells[down][across][half], is_first);
                    cells[down][across][half] = 0.0;
                }
    }
};

#else

// A narrow design has fewer cells than threads, so LANES threads share each one's rows.
constexpr int CELLS = ACROSS * (ACROSS + 1) / 2, LANES = THREADS / CELLS, PITCH = PADDED + 1;

struct Sums {
    REAL cells[4][4];
    int top, left, lane;

    __device__ Sums() : cells{}, top(threadIdx.x % CELLS), left(0), lane(threadIdx.x / CELLS) {
        while (top > left) top -= ++left;
    }
    __device__ void add(const REAL (*z)[PITCH]) {
        if (lane >= LANES) return;
#pragma unroll 1
        for (int i = lane; i < ROWS; i += LANES)
            for (int a = 0; a < 4; a++)
                for (int b = 0; b < 4; b++) cells[a][b] += z[i][4 * top + a] * z[i][4 * left + b];
    }
    __device__ void flush(double* part, bool is_first) {
        if (lane >= LANES) return;
        part += lane * PART_CELLS + part_cell(4 * top, 4 * left);
        for (int a = 0; a < 4; a++)
            for (int b = 0; b < 4; b++) {
                add_to(part + 8 * a + b, cells[a][b], is_first);
                cells[a][b] = 0.0;
            }
    }
};

#endif

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
gram_tiles(const Rows rows, const int* starts, double* parts, double* row_totals) {
    __shared__ Table table;
    __shared__ Tile tile;
    // Here a row's `weight` is the root of it.
    __shared__ Weighted weighted[ROWS];
    __shared__ REAL z[ROWS][PITCH];
    for (int cell = threadIdx.x; cell < ROWS * PITCH; cell += THREADS) z[cell / PITCH][cell % PITCH] = 0;
    fill_table(table, rows, true);
    Sums sums;
    Totals totals;

    for (Segment segment = next_segment(rows, starts, blockIdx.x, gridDim.x, ROWS, -1); segment.step;
         segment = next_segment(rows, starts, blockIdx.x, gridDim.x, ROWS, segment.end)) {
        int first = segment.first;
        if (first < segment.end) fetch(tile, table, rows, first, segment.end);
        do {
            const bool is_first = first == segment.first;
            for (int left = rows.run; left && first < segment.end; left--, first += segment.step) {
                wait_for_tile();
                const Weighted own = weigh_tile(tile, table, rows, first, segment.end, totals);
                if (threadIdx.x < ROWS)
                    weighted[threadIdx.x] = {own.weight == 1.0 ? 1.0 : sqrt(own.weight), own.response, own.mark};
                __syncthreads();
#pragma unroll 1
                for (int cell = threadIdx.x; cell < ROWS * PADDED; cell += THREADS) {
                    const int i = cell / PADDED, j = cell % PADDED;
                    const bool is_mark = table.columns[j].kind == MARK;
                    z[i][j] = is_mark ? weighted[i].mark : centred(tile, table, weighted[i], i, j) * weighted[i].weight;
                }
                __syncthreads();
                if (first + segment.step < segment.end) fetch(tile, table, rows, first + segment.step, segment.end);
                sums.add(z);
            }
            sums.flush(parts + (int64)segment.slot * LANES * PART_CELLS, is_first);
        } while (first < segment.end);
    }
    totals.write(row_totals);
}
