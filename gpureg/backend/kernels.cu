// Kernels that convert, centre, weight and multiply a block of rows in one read of its memory.
//
// The caller defines WIDTH (the columns of Z), ROWS (those in a tile), THREADS, and REAL, the type
// of the products within one tile. Tiles are summed in double. No header is needed, and there are
// no atomics, so the same launch gives the same bits.

typedef long long int64;

// A column of Z: its address, its stride in bytes, and its item size, which is 0 for the ones.
struct Column {
    int64 address, stride, size;
};

#define CELLS_ACROSS ((WIDTH + 3) / 4)
#define PADDED (4 * CELLS_ACROSS)
// Each thread sums 4 x 4 cells of the upper triangle. A narrow design has fewer cells than threads,
// so LANES threads share each one's rows. In a wide design, a thread has several cells.
#define CELLS (CELLS_ACROSS * (CELLS_ACROSS + 1) / 2)
#define LANES (CELLS < THREADS ? THREADS / CELLS : 1)
#define CELLS_EACH ((CELLS + THREADS - 1) / THREADS)

// The odd pitch spreads a row over the banks of shared memory.
typedef REAL Tile[PADDED][ROWS + 1];

// Neighbouring threads read neighbouring addresses: along a row if `by_row`, else down a column.
__device__ void fill(Tile tile, const Column* columns, const double* centre, const double* roots,
                     const int64* pick, int64 first, int64 n_rows, int by_row) {
    for (int cell = threadIdx.x; cell < PADDED * ROWS; cell += THREADS) {
        const int j = by_row ? cell % PADDED : cell / ROWS;
        const int i = by_row ? cell / PADDED : cell % ROWS;
        const int64 row = first + i;
        double value = 0.0;
        if (j < WIDTH && row < n_rows) {
            const Column column = columns[j];
            // The response, which is last, holds the picked rows already.
            const int64 source = pick && j < WIDTH - 1 ? pick[row] : row;
            const char* at = (const char*)(column.address + source * column.stride);
            value = column.size == 8 ? *(const double*)at : column.size ? *(const float*)at : 1.0;
            value = (value - centre[j]) * (roots ? roots[row] : 1.0);
        }
        tile[j][i] = (REAL)value;
    }
}

// Writes the upper triangle of a PADDED x PADDED product for each thread block and lane.
extern "C" __global__ void gram(const Column* columns, const double* centre, const double* roots,
                                const int64* pick, int64 n_rows, int by_row, double* products) {
    __shared__ Tile tile;
    const int lane = LANES > 1 ? threadIdx.x / CELLS : 0;
    int top[CELLS_EACH], left[CELLS_EACH];
    double totals[CELLS_EACH][4][4] = {};
#pragma unroll
    for (int own = 0; own < CELLS_EACH; own++) {
        int cell = LANES > 1 ? threadIdx.x % CELLS : threadIdx.x + own * THREADS;
        const bool idle = lane >= LANES || cell >= CELLS;
        int across = 0;
        while (cell > across) cell -= ++across;
        top[own] = idle ? -1 : 4 * cell;
        left[own] = 4 * across;
    }
    for (int64 first = (int64)blockIdx.x * ROWS; first < n_rows; first += (int64)gridDim.x * ROWS) {
        fill(tile, columns, centre, roots, pick, first, n_rows, by_row);
        __syncthreads();
#pragma unroll
        for (int own = 0; own < CELLS_EACH; own++) {
            if (top[own] < 0) continue;
            REAL sums[4][4] = {};
            for (int i = lane; i < ROWS; i += LANES)
                for (int a = 0; a < 4; a++)
                    for (int b = 0; b < 4; b++)
                        sums[a][b] += tile[top[own] + a][i] * tile[left[own] + b][i];
            for (int a = 0; a < 4; a++)
                for (int b = 0; b < 4; b++) totals[own][a][b] += sums[a][b];
        }
        __syncthreads();
    }
    double* product = products + ((int64)blockIdx.x * LANES + lane) * PADDED * PADDED;
#pragma unroll
    for (int own = 0; own < CELLS_EACH; own++)
        for (int a = 0; a < 4 && top[own] >= 0; a++)
            for (int b = 0; b < 4; b++)
                product[(top[own] + a) * PADDED + left[own] + b] = totals[own][a][b];
}

// Writes (Z - centre) times a WIDTH x n_outputs matrix, as n_outputs x n_rows.
extern "C" __global__ void rows_times(const Column* columns, const double* centre,
                                      const double* matrix, const int64* pick, int64 n_rows,
                                      int by_row, int n_outputs, double* out) {
    __shared__ Tile tile;
    for (int64 first = (int64)blockIdx.x * ROWS; first < n_rows; first += (int64)gridDim.x * ROWS) {
        fill(tile, columns, centre, 0, pick, first, n_rows, by_row);
        __syncthreads();
        for (int cell = threadIdx.x; cell < n_outputs * ROWS; cell += THREADS) {
            const int output = cell / ROWS, i = cell % ROWS;
            double sum = 0.0;
            for (int j = 0; j < WIDTH; j++) sum += tile[j][i] * matrix[j * n_outputs + output];
            if (first + i < n_rows) out[output * n_rows + first + i] = sum;
        }
        __syncthreads();
    }
}
