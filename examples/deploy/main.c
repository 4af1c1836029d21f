/* Runs the kernels of kernels.py with no Python, and checks them against plain loops.
 *
 *   tilewright build kernels.py -o bundle
 *   gcc main.c -Ibundle/include -I$CUDA_HOME/include bundle/lib/libkernels.a -L$CUDA_HOME/lib64 -lcudart -lm
 *
 * The CUDA runtime serves only to allocate and copy. CMakeLists.txt builds the same program.
 */
#include <cuda_runtime_api.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

typedef uint16_t bfloat16;
typedef struct { void *host, *device; size_t bytes; } Array;

static void check_cuda(cudaError_t status) {
    if (status == cudaSuccess) return;
    fprintf(stderr, "%s\n", cudaGetErrorString(status));
    exit(1);
}

static void check_kernel(int status) {
    if (status == TILEWRIGHT_SUCCESS) return;
    fprintf(stderr, "%s\n", kernels_last_error());
    exit(1);
}

/* Both copies hold random bfloat16 values between -1 and 1. */
static Array random_array(size_t bytes) {
    Array array = {malloc(bytes + 1), NULL, bytes};
    for (size_t i = 0; i < bytes / 2; i++) {
        const float value = rand() / (RAND_MAX / 2.0f) - 1;
        memcpy((bfloat16 *)array.host + i, (const char *)&value + 2, 2);
    }
    check_cuda(cudaMalloc(&array.device, bytes));
    check_cuda(cudaMemcpy(array.device, array.host, bytes, cudaMemcpyHostToDevice));
    return array;
}

static void fetch(Array array) { check_cuda(cudaMemcpy(array.host, array.device, array.bytes, cudaMemcpyDeviceToHost)); }

static void release(Array array) {
    free(array.host);
    check_cuda(cudaFree(array.device));
}

static float at(Array array, size_t index) {
    float value = 0;
    memcpy((char *)&value + 2, (const bfloat16 *)array.host + index, 2);
    return value;
}

static int is_off(float got, float want) { return !(fabsf(got - want) <= 0.01f + 0.01f * fabsf(want)); }

static int report(const char *title, int wrong) {
    printf("%s: %s\n", title, wrong ? "WRONG" : "right");
    return wrong != 0;
}

static int run_gemm(int m, int k) {
    enum { N = 512 };
    Array a = random_array(2 * m * k), b = random_array(2 * N * k), c = random_array(2 * m * N);
    check_kernel(kernels_gemm(NULL, a.device, b.device, c.device, NULL, NULL, m, k));
    fetch(c);
    int wrong = 0;
    for (int index = 0; index < m * N; index += 7) {
        float sum = 0;
        for (int i = 0; i < k; i++) sum += at(a, index / N * k + i) * at(b, index % N * k + i);
        wrong += is_off(at(c, index), sum);
    }
    release(a), release(b), release(c);
    char title[64];
    snprintf(title, sizeof title, "GEMM with M = %d and K = %d", m, k);
    return report(title, wrong);
}

static int run_attention(int length) {
    enum { HEADS = 2, DIM = 64 };
    const size_t bytes = 2 * HEADS * length * DIM;
    Array q = random_array(bytes), k = random_array(bytes), v = random_array(bytes), out = random_array(bytes);
    check_kernel(kernels_attention(NULL, q.device, k.device, v.device, out.device, NULL, NULL, NULL, length, length));
    fetch(out);
    int wrong = 0;
    for (int row = 0; row < HEADS * length; row++) {
        float total = 0, sums[DIM] = {0};
        for (int key = row / length * length; key <= row; key++) {
            float score = 0;
            for (int i = 0; i < DIM; i++) score += at(q, row * DIM + i) * at(k, key * DIM + i);
            const float weight = expf(score / sqrtf(DIM));
            total += weight;
            for (int i = 0; i < DIM; i++) sums[i] += weight * at(v, key * DIM + i);
        }
        for (int i = 0; i < DIM; i++) wrong += is_off(at(out, row * DIM + i), sums[i] / total);
    }
    release(q), release(k), release(v), release(out);
    return report("causal attention", wrong);
}

static int run_rotate(int turns) {
    enum { BLOCKS = 32, ROW_BYTES = 128 * 4 };
    Array rows = random_array(BLOCKS * ROW_BYTES), spare = random_array(BLOCKS * ROW_BYTES);
    memcpy(spare.host, rows.host, rows.bytes);
    check_kernel(kernels_rotate(NULL, rows.device, spare.device, turns));
    fetch(rows);
    int wrong = 0;
    for (int row = 0; row < BLOCKS; row++) {
        const char *want = (const char *)spare.host + (row + turns) % BLOCKS * ROW_BYTES;
        wrong += memcmp((const char *)rows.host + row * ROW_BYTES, want, ROW_BYTES) != 0;
    }
    release(rows), release(spare);
    return report("rotation with grid barriers", wrong);
}

int main(void) {
    int failures = run_gemm(300, 4096);
    failures += run_gemm(77, 333);
    failures += run_gemm(130, 0);
    failures += run_attention(333);
    failures += run_rotate(101);
    return failures != 0;
}
