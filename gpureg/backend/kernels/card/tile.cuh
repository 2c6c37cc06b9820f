// A tile of ROWS rows in shared memory, for the kernels that cannot work from registers.

// So many threads share the dot products of one row.
constexpr int SHARERS = THREADS / ROWS < 8 ? THREADS / ROWS : 8;

struct Tile {
    // The cells as they are stored. The odd pitch spreads a column over the banks.
    int64 bits[ROWS][PADDED + 1];
    int sources[ROWS];
    double dots[at_least_one(N_PRODUCTS)][N_PRODUCTS ? SHARERS : 1][N_PRODUCTS ? ROWS : 1];
};

// From Ampere on, the copy passes through no register, and the thread does not wait for it.
__device__ inline void copy_cell(int64* cell, const Column& column, int source) {
    const char* at = cell_address(column, source);
    const int kind = stored_kind(column);
#if defined(__CUDACC__) && __CUDA_ARCH__ >= 800
    const unsigned target = (unsigned)__cvta_generic_to_shared(cell);
    if (kind <= INT64) asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(target), "l"(at) : "memory");
    else if (kind <= INT32) asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(at) : "memory");
    else
#endif
        *cell = load(at, kind);
}

__device__ inline void prefetch(const Column& column, int row) {
#ifdef __CUDACC__
    if (column.address) asm volatile("prefetch.global.L1 [%0];" ::"l"(cell_address(column, row)));
#endif
}

// Starts to copy the rows from `first`. Past the `end`, it repeats the last one.
// Neighbouring threads read neighbouring addresses: along a row if `by_row`, else down a column.
__device__ inline void fetch(Tile& tile, const Table& table, const Rows& rows, int first, int end) {
    if (threadIdx.x < ROWS) {
        const int row = row_at(rows, min(first + (int)threadIdx.x, end - 1));
        tile.sources[threadIdx.x] = source_of(rows, row);
        prefetch(rows.response, row);
        prefetch(rows.weights, row);
    }
    __syncthreads();
    if (rows.by_row) {
        for (int j = threadIdx.x % 32; j < rows.width - 1; j += 32) {
            const Column column = table.columns[j];
            if (!column.address) continue;
#pragma unroll 4
            for (int i = threadIdx.x / 32; i < ROWS; i += WARPS) copy_cell(&tile.bits[i][j], column, tile.sources[i]);
        }
    } else {
        const int i = threadIdx.x % ROWS, source = tile.sources[i];
#pragma unroll 4
        for (int j = threadIdx.x / ROWS; j < rows.width - 1; j += THREADS / ROWS)
            if (table.columns[j].address) copy_cell(&tile.bits[i][j], table.columns[j], source);
    }
}

__device__ inline void wait_for_tile() {
#if defined(__CUDACC__) && __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncthreads();
}

__device__ inline double stored(const Tile& tile, const Column& column, int i, int j) {
    return column.address ? decode(tile.bits[i][j], stored_kind(column)) : 0.0;
}

// Returns a cell of Z less its centre. `row` has the response.
__device__ inline double centred(const Tile& tile, const Table& table, const Weighted& row, int i, int j) {
    const Column column = table.columns[j];
    return (column.kind == RESPONSE ? row.response : stored(tile, column, i, j)) - table.centre[j];
}

// Every thread must call this. The first ROWS get a row each, with the weight 0 past the `end`.
__device__ inline Weighted weigh_tile(Tile& tile, const Table& table, const Rows& rows, int first, int end, Totals& totals) {
    const int i = threadIdx.x % ROWS, sharer = threadIdx.x / ROWS;
    double dots[at_least_one(N_PRODUCTS)] = {};
    if (N_PRODUCTS) {
        for (int j = sharer; j < rows.width - 1 && sharer < SHARERS; j += SHARERS) {
            const double value = stored(tile, table.columns[j], i, j) - table.row_centre[j];
            for (int v = 0; v < N_PRODUCTS; v++) dots[v] += value * table.vectors[v][j];
        }
        for (int v = 0; v < N_PRODUCTS && sharer < SHARERS; v++) tile.dots[v][sharer][i] = dots[v];
        __syncthreads();
        for (int v = 0; v < N_PRODUCTS && !sharer; v++)
            for (int other = 1; other < SHARERS; other++) dots[v] += tile.dots[v][other][i];
    }
    if (sharer || first + i >= end) return {};
    return weigh(rows, row_at(rows, first + i), tile.sources[i], dots, 0.0, totals);
}
