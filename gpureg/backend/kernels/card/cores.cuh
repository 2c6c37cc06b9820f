// The float64 tensor cores. A warp adds A B to C, for A of 8 x 4 and B of 4 x 8.
//
// With g = lane / 4 and k = lane % 4, a lane holds A[g][k], B[k][g], C[g][2k] and C[g][2k + 1].
// Cards and compilers without the instruction do the same through shared memory.

#if defined(__CUDACC__) && __CUDA_ARCH__ >= 800

struct Cores {
    __device__ void multiply(double a, double b, double& c0, double& c1) {
        asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                     : "+d"(c0), "+d"(c1) : "d"(a), "d"(b));
    }
};

#else

// With two buffers in turn, a lane never writes the one that a slower lane still reads. A large
// block has room for only one, and waits twice.
enum { BUFFERS = WARPS > 8 ? 1 : 2 };

// It is static, or a host's linker would give all variants the same buffers, whatever their size.
static __device__ double* warp_buffer(int turn) {
    __shared__ double buffers[WARPS][BUFFERS][64];
    return buffers[threadIdx.x / 32][turn];
}

struct Cores {
    int turn = 0;

    __device__ void multiply(double a, double b, double& c0, double& c1) {
        double* buffer = warp_buffer(turn ^= BUFFERS - 1);
        const int lane = threadIdx.x % 32;
        if (BUFFERS == 1) __syncwarp();
        buffer[lane] = a;
        buffer[32 + lane] = b;
        __syncwarp();
        for (int k = 0; k < 4; k++) {
            c0 += buffer[lane / 4 * 4 + k] * buffer[32 + lane % 4 * 8 + k];
            c1 += buffer[lane / 4 * 4 + k] * buffer[36 + lane % 4 * 8 + k];
        }
    }
};

#endif

// Two products with the same B. Hopper has one instruction for them, at twice the rate.
__device__ inline void multiply_pair(Cores& cores, double a, double below, double b, double* c, double* d) {
#if defined(__CUDACC__) && __CUDA_ARCH__ >= 900
    asm volatile("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+d"(c[0]), "+d"(c[1]), "+d"(d[0]), "+d"(d[1]) : "d"(a), "d"(below), "d"(b));
#else
    cores.multiply(a, b, c[0], c[1]);
    cores.multiply(below, b, d[0], d[1]);
#endif
}
