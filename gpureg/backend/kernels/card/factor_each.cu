// Factorisations of many small matrices in C order. A thread block has a matrix, and a thread has
// every THREADS-th column.

// Does as `decompose.cholesky_each`.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
cholesky_each(const double* grams, int size, double* uppers) {
    const double* gram = grams + (int64)blockIdx.x * size * size;
    double* upper = uppers + (int64)blockIdx.x * size * size;
    for (int i = 0; i < size; i++) {
        double pivot = gram[i * size + i];
        for (int k = 0; k < i; k++) pivot -= upper[k * size + i] * upper[k * size + i];
        for (int j = threadIdx.x; j < size; j += THREADS) {
            double value = j == i ? 1e-8 : 0.0;
            if (j >= i && pivot > 1e-16) {
                value = gram[i * size + j];
                for (int k = 0; k < i; k++) value -= upper[k * size + i] * upper[k * size + j];
                value /= sqrt(pivot);
            }
            upper[i * size + j] = value - value == 0.0 ? value : 0.0;
        }
        __syncthreads();
    }
}

// Householder QR, with LAPACK's signs. It overwrites `matrices`, and writes each R to `uppers`.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
qr_each(double* matrices, int height, int size, double* uppers) {
    double* a = matrices + (int64)blockIdx.x * height * size;
    double* upper = uppers + (int64)blockIdx.x * size * size;
    for (int k = 0; k < size; k++) {
        // The norm is scaled, so that its squares neither overflow nor vanish.
        const double top = a[k * size + k];
        double largest = 0.0, squares = 0.0;
        for (int i = k + 1; i < height; i++) largest = larger(largest, fabs(a[i * size + k]));
        const bool reflects = largest != 0.0;
        largest = larger(largest, fabs(top));
        for (int i = k; i < height && reflects; i++) squares += (a[i * size + k] / largest) * (a[i * size + k] / largest);
        const double pivot = reflects ? -copysign(largest * sqrt(squares), top) : top;
        // The reflection's vector is 1, and then the rest of the column over `head`.
        const double head = top - pivot;
        __syncthreads();
        for (int i = k + 1 + threadIdx.x; i < height && reflects; i += THREADS) a[i * size + k] /= head;
        __syncthreads();
        for (int j = threadIdx.x; j < size; j += THREADS) {
            if (j > k && reflects) {
                double dot = a[k * size + j];
                for (int i = k + 1; i < height; i++) dot += a[i * size + k] * a[i * size + j];
                dot *= head / pivot;
                a[k * size + j] += dot;
                for (int i = k + 1; i < height; i++) a[i * size + j] += dot * a[i * size + k];
            }
            upper[k * size + j] = j < k ? 0.0 : j == k ? pivot : a[k * size + j];
        }
        __syncthreads();
    }
}
