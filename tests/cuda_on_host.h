// Runs a CUDA kernel on the host: one thread block at a time, with a real thread for each of its own.
#include <pthread.h>

#include <functional>
#include <thread>
#include <vector>

struct Index {
    int x;
};
static thread_local Index threadIdx;
static Index blockIdx, gridDim;
static pthread_barrier_t barrier;

#define __global__
#define __device__
#define __shared__ static
#define __syncthreads() pthread_barrier_wait(&barrier)
#include KERNELS

static void launch(int grid, const std::function<void()>& kernel) {
    pthread_barrier_init(&barrier, nullptr, THREADS);
    gridDim.x = grid;
    for (blockIdx.x = 0; blockIdx.x < grid; blockIdx.x++) {
        std::vector<std::thread> threads;
        for (int x = 0; x < THREADS; x++)
            threads.emplace_back([&, x] {
                threadIdx.x = x;
                kernel();
            });
        for (auto& thread : threads) thread.join();
    }
    pthread_barrier_destroy(&barrier);
}

extern "C" void launch_gram(int grid, int64* a) {
    launch(grid, [=] {
        gram((Column*)a[0], (double*)a[1], (double*)a[2], (int64*)a[3], a[4], a[5], (double*)a[6]);
    });
}

extern "C" void launch_rows_times(int grid, int64* a) {
    launch(grid, [=] {
        rows_times((Column*)a[0], (double*)a[1], (double*)a[2], (int64*)a[3], a[4], a[5], a[6],
              (double*)a[7]);
    });
}
