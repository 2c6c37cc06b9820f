// A stable radix sort of the rows by their codes. A thread block is one warp, with a span of rows.

// Returns the lanes that have the same digit as this one.
static __device__ unsigned lanes_with(int digit) {
#if defined(__CUDACC__) && __CUDA_ARCH__ >= 700
    return __match_any_sync(~0u, digit);
#else
    __shared__ int digits[32];
    digits[threadIdx.x] = digit;
    __syncwarp();
    unsigned same = 0;
    for (int lane = 0; lane < 32; lane++) same |= (unsigned)(digits[lane] == digit) << lane;
    return same;
#endif
}

// Without `sorted`, writes how often each warp meets each digit to `counts`, as digits x warps.
// With it, `counts` holds the running totals of those, and the rows are put in their places.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
sort_codes(const Rows rows, int shift, int n_digits, int* counts, int* sorted) {
    __shared__ int next[MOST_DIGITS];
    for (int digit = threadIdx.x; digit < n_digits; digit += THREADS) {
        const int cell = digit * gridDim.x + blockIdx.x;
        next[digit] = sorted && cell ? counts[cell - 1] : 0;
    }
    __syncwarp();
    const int end = min(((int)blockIdx.x + 1) * rows.span, rows.n_rows);
    for (int first = blockIdx.x * rows.span; first < end; first += THREADS) {
        const bool is_row = first + threadIdx.x < end;
        const int row = is_row ? row_at(rows, first + threadIdx.x) : 0;
        const int digit = is_row ? (code_of(rows.codes, row, rows.n_groups) >> shift) & (n_digits - 1) : -1;
        const unsigned same = lanes_with(digit);
        const int rank = __popc(same & ((1u << threadIdx.x) - 1));
        if (sorted && is_row) sorted[next[digit] + rank] = row;
        __syncwarp();
        if (is_row && !rank) next[digit] += __popc(same);
        __syncwarp();
    }
    for (int digit = threadIdx.x; digit < n_digits && !sorted; digit += THREADS)
        counts[digit * gridDim.x + blockIdx.x] = next[digit];
}

// Writes where each group starts among the sorted rows, and where the last one ends.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) find_starts(const Rows rows, int* starts) {
    const int group = blockIdx.x * THREADS + threadIdx.x;
    if (group > rows.n_groups) return;
    int low = 0, high = rows.n_rows;
    while (low < high) {
        const int middle = low + (high - low) / 2;
        if (code_of(rows.codes, rows.order[middle], rows.n_groups) < group) low = middle + 1;
        else high = middle;
    }
    starts[group] = low;
}
