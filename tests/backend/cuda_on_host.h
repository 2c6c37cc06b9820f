// Enough of CUDA to run the kernels' source under a sanitizer: each CUDA thread is a real thread.
// The thread blocks take turns, since they share the variables that stand for shared memory.
#include <math.h>
#include <pthread.h>
#include <string.h>

#include <thread>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)

struct Index {
    unsigned x, y;
};
static thread_local Index threadIdx, blockIdx;
static Index blockDim, gridDim;
static pthread_barrier_t block_barrier, warp_barriers[32];
static double* dynamic_shared;

static int thread_number() { return threadIdx.y * blockDim.x + threadIdx.x; }
static void __syncthreads() { pthread_barrier_wait(&block_barrier); }
static void __syncwarp() { pthread_barrier_wait(&warp_barriers[thread_number() / 32]); }

static double __shfl_xor_sync(unsigned, double value, int flip) {
    static double values[1024];
    values[thread_number()] = value;
    __syncwarp();
    value = values[thread_number() ^ flip];
    __syncwarp();
    return value;
}

static int min(int a, int b) { return a < b ? a : b; }
static int max(int a, int b) { return a > b ? a : b; }
static int __popc(unsigned bits) { return __builtin_popcount(bits); }
static int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
static double __dadd_rn(double a, double b) { return a + b; }
static double __dmul_rn(double a, double b) { return a * b; }

// It orders no other access, as on a card, so it hides no race from the sanitizer.
static double atomicAdd(double* cell, double term) {
    double before, after;
    __atomic_load(cell, &before, __ATOMIC_RELAXED);
    do after = before + term;
    while (!__atomic_compare_exchange(cell, &before, &after, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    return before;
}

template <class To>
static To from_bytes(const void* bytes) {
    To value;
    memcpy((void*)&value, bytes, sizeof value);
    return value;
}
static double __longlong_as_double(long long bits) { return from_bytes<double>(&bits); }
static float __int_as_float(int bits) { return from_bytes<float>(&bits); }

template <class... Arguments, size_t... i>
static void call(void (*kernel)(Arguments...), void** arguments, std::index_sequence<i...>) {
    kernel(from_bytes<Arguments>(arguments[i])...);
}

template <class... Arguments>
static void run(void (*kernel)(Arguments...), const unsigned* sizes, void** arguments) {
    gridDim = {sizes[0], 1};
    blockDim = {sizes[1], sizes[2]};
    std::vector<double> shared(sizes[3] / 8);
    dynamic_shared = shared.data();
    pthread_barrier_init(&block_barrier, nullptr, blockDim.x * blockDim.y);
    for (auto& barrier : warp_barriers) pthread_barrier_init(&barrier, nullptr, 32);
    std::vector<std::thread> threads;
    for (unsigned number = 0; number < blockDim.x * blockDim.y; number++)
        threads.emplace_back([=] {
            threadIdx = {number % blockDim.x, number / blockDim.x};
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
                call(kernel, arguments, std::index_sequence_for<Arguments...>());
                __syncthreads();
            }
        });
    for (auto& thread : threads) thread.join();
}
