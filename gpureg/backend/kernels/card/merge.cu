// Adds up the teams' parts, always in the same order, into n_groups x n_cells.
//
// With a `width`, the parts are tiles of cross-products, and the result is square. Cells from
// `n_sums` on are maxima. With `starts`, a group's parts are in the slots that `next_segment` gave.
// The blockDim.y threads of a cell share its parts.

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
merge(const double* parts, int part_cells, int n_teams, const int* starts, int span, int n_groups,
      int n_cells, int width, int n_sums, double* out) {
    __shared__ double shares[THREADS];
    const int64 index = (int64)blockIdx.x * blockDim.x + threadIdx.x;
    const int group = index / n_cells, cell = index % n_cells;
    const bool is_sum = cell < n_sums;
    double total = is_sum ? 0.0 : lowest();
    const auto add = [&](double value) { total = is_sum ? total + value : larger(total, value); };
    if (group < n_groups) {
        int first = 0, end = n_teams, own = cell;
        if (width) own = part_cell(min(cell / width, cell % width), max(cell / width, cell % width));
        if (starts) {
            first = starts[group] / span + group;
            end = starts[group + 1] > starts[group] ? (starts[group + 1] - 1) / span + group + 1 : first;
        }
#pragma unroll 8
        for (int slot = first + threadIdx.y; slot < end; slot += blockDim.y) add(parts[(int64)slot * part_cells + own]);
    }
    shares[threadIdx.y * blockDim.x + threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.y || group >= n_groups) return;
    for (int other = 1; other < blockDim.y; other++) add(shares[other * blockDim.x + threadIdx.x]);
    out[index] = total;
}
