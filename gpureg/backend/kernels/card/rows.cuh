// How every kernel finds a block's rows, and runs the row function on them.
//
// The caller defines THREADS, PADDED (the columns, rounded up to 8) and KIND, the one kind of all
// stored columns or MIXED. With ROW_FUNCTION it also defines N_PRODUCTS, N_SUMS, N_MAXIMA and
// `row_function`. No kernel uses atomics, so the same launch always gives the same bits.

typedef long long int64;

// ONES, RESPONSE and MARK are made by the kernel, and have no address.
enum Kind { NONE, ONES, RESPONSE, MARK, FLOAT64, INT64, FLOAT32, INT32, INT16, INT8, UINT8, MIXED };

struct Column {
    const char* address;
    int stride, kind;
};

// Passed by value, so that a launch needs no upload. `arguments.py` packs it.
struct Rows {
    // These have an entry for each row that is picked. `columns` also hold the other rows.
    Column response, weights, offset, frequencies, trials, codes;
    const int64* pick;
    // If given, the rows sorted by their codes. Each team of threads takes `span` of them.
    const int* order;
    // The row function sees the products of the columns less `row_centre` with `matrix`.
    const double *centre, *row_centre, *matrix;
    // The number in the input of the first row.
    int64 start;
    // `width` counts the columns of Z. A sum joins its total after `run` tiles.
    int n_rows, width, n_groups, span, run, by_row;
    double constants[MOST_CONSTANTS];
    Column columns[PADDED];
};

#ifndef N_PRODUCTS
#define N_PRODUCTS 0
#define N_SUMS 0
#define N_MAXIMA 0
#endif
enum { N_TOTALS = N_SUMS + N_MAXIMA, WARPS = THREADS / 32 };

constexpr __device__ int at_least_one(int count) { return count ? count : 1; }

__device__ inline double lowest() { return __longlong_as_double(0xfff0000000000000ull); }

// Unlike fmax, this keeps a NaN.
__device__ inline double larger(double a, double b) { return a > b || a != a ? a : b; }

#ifdef ROW_FUNCTION
__device__ inline void row_function(const double* in, const double* constants, double* out);
#endif

// Loading and decoding are apart so that many loads can be in flight before the first is used.
__device__ inline int64 load(const char* at, int kind) {
    if (kind <= INT64) return *(const int64*)at;
    if (kind <= INT32) return *(const int*)at;
    if (kind == INT16) return *(const short*)at;
    return kind == INT8 ? *(const signed char*)at : *(const unsigned char*)at;
}

__device__ inline double decode(int64 bits, int kind) {
    if (kind == FLOAT64) return __longlong_as_double(bits);
    if (kind == FLOAT32) return __int_as_float((int)bits);
    return kind == INT64 ? (double)bits : (double)(int)bits;
}

__device__ inline int stored_kind(const Column& column) { return KIND == MIXED ? column.kind : KIND; }

__device__ inline const char* cell_address(const Column& column, int row) {
    return column.address + (int64)row * column.stride;
}

__device__ inline double value_or(const Column& column, int row, double absent) {
    return column.address ? decode(load(cell_address(column, row), column.kind), column.kind) : absent;
}

// A code that is out of range counts as `n_groups`, the group that is left out.
__device__ inline int code_of(const Column& codes, int row, int n_groups) {
    if (!codes.address) return 0;
    const int64 code = load(cell_address(codes, row), codes.kind);
    return code < 0 || code > n_groups ? n_groups : (int)code;
}

__device__ inline int row_at(const Rows& rows, int position) {
    return rows.order ? rows.order[position] : position;
}

__device__ inline int source_of(const Rows& rows, int row) {
    return rows.pick ? (int)rows.pick[row] : row;
}

__device__ inline double scrambled(unsigned count) {
    return (int)(count * (count * MARK_SQUARE + MARK_LINEAR)) * (1.0 / 2147483648.0);
}

// The same number as `marks.row_marks` gives.
__device__ inline double mark_of(unsigned long long number) {
    return scrambled(number % PAGE_ROWS + 1) * (scrambled(number / PAGE_ROWS) / 2 + 1);
}

// The columns in shared memory, where a warp can read different ones at once.
struct Table {
    Column columns[PADDED];
    double centre[PADDED], row_centre[PADDED], vectors[at_least_one(N_PRODUCTS)][PADDED];
};

// A column without an address reads as 0, so a centre of -1 makes the ones.
__device__ inline void fill_table(Table& table, const Rows& rows, bool with_vectors) {
    for (int j = threadIdx.x; j < PADDED; j += THREADS) {
        const double ones = rows.columns[j].kind == ONES;
        table.columns[j] = rows.columns[j];
        table.centre[j] = (rows.centre && j < rows.width ? rows.centre[j] : 0.0) - ones;
        table.row_centre[j] = (rows.row_centre && j < rows.width ? rows.row_centre[j] : 0.0) - ones;
        for (int v = 0; v < N_PRODUCTS && with_vectors; v++)
            table.vectors[v][j] = j < rows.width - 1 ? rows.matrix[j * N_PRODUCTS + v] : 0.0;
    }
    __syncthreads();
}

// A thread's share of the row function's sums, and then of its maxima.
struct Totals {
    double values[at_least_one(N_TOTALS)];

    __device__ Totals() {
        for (int i = 0; i < N_TOTALS; i++) values[i] = i < N_SUMS ? 0.0 : lowest();
    }
    __device__ void add(int i, double value) {
        values[i] = i < N_SUMS ? values[i] + value : larger(values[i], value);
    }
    // Every thread must call this. It writes a row of `out` for each warp.
    __device__ void write(double* out) {
#pragma unroll
        for (int i = 0; i < N_TOTALS; i++) {
            for (int flip = 16; flip; flip /= 2) add(i, __shfl_xor_sync(~0u, values[i], flip));
            if (threadIdx.x % 32 == 0) out[(blockIdx.x * WARPS + threadIdx.x / 32) * N_TOTALS + i] = values[i];
        }
    }
};

struct Weighted {
    double weight, response, mark;
};

// Returns a row's weight and response, as stored or as the row function makes them.
__device__ inline Weighted weigh(const Rows& rows, int row, int source, const double* products,
                                 double spread, Totals& totals) {
    const double response = value_or(rows.response, row, 0.0), offset = value_or(rows.offset, row, 0.0);
    const double weight = value_or(rows.weights, row, 1.0), mark = mark_of(rows.start + source);
#ifdef ROW_FUNCTION
    const double frequency = value_or(rows.frequencies, row, 1.0), trials = value_or(rows.trials, row, 1.0);
    double in[7 + N_PRODUCTS] = {response, weight, offset, frequency, trials, mark, spread}, out[2 + N_TOTALS];
    // The response is a column of Z too, so a NaN in it must show in the products.
    for (int v = 0; v < N_PRODUCTS; v++) in[7 + v] = products[v] + 0.0 * (response - offset);
    row_function(in, rows.constants, out);
#pragma unroll
    for (int i = 0; i < N_TOTALS; i++) totals.add(i, out[2 + i]);
    return {out[0], out[1], mark};
#else
    return {weight, response - offset, mark};
#endif
}

// The rows of one group that fall to a team: every `step`th tile from `first`.
struct Segment {
    int first, end, step, slot;
};

// Unsorted rows are dealt out tile by tile. Sorted ones are cut into equal spans whatever the
// groups' sizes, and a team writes its part of a group to the slot `team + group`, which no other
// has. Pass the end of the last segment, or -1 for the first. There is none left if `step` is 0.
__device__ inline Segment next_segment(const Rows& rows, const int* starts, int team, int n_teams,
                                       int tile_rows, int after) {
    if (!starts) return {team * tile_rows, rows.n_rows, after < 0 ? n_teams * tile_rows : 0, team};
    const int first = max(after, team * rows.span), end = min((team + 1) * rows.span, starts[rows.n_groups]);
    if (first >= end) return {0, 0, 0, 0};
    const int group = code_of(rows.codes, rows.order[first], rows.n_groups);
    return {first, min(end, starts[group + 1]), tile_rows, team + group};
}

// Partial cross-products are stored as the 8 x 8 tiles on and above the diagonal.
enum { TILES = PADDED / 8, PART_CELLS = 32 * TILES * (TILES + 1) };

__device__ inline int part_cell(int i, int j) {
    return 64 * (j / 8 * (j / 8 + 1) / 2 + i / 8) + i % 8 * 8 + j % 8;
}

__device__ inline void add_to(double* total, double value, bool is_first) {
    *total = is_first ? value : *total + value;
}
