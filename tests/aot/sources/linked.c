/* Drives the kernels `amplified` and `boosted` of programs.py, which share the variables of effects.cu, and prints
 * what came of it. The build defines their names, VARIABLE(name), and for a registered bundle KEY(name) and KERNEL. */
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>

#include "names.h"

#define CHECK(action) do { int status = (action); if (status) { printf("%s: %d\n", #action, status); exit(1); } } while (0)

static float *data;

static void refill(void) {
    const float start[64] = {1, 2, 3, 4};
    CHECK(cudaMalloc((void **)&data, sizeof start));
    CHECK(cudaMemcpy(data, start, sizeof start, cudaMemcpyHostToDevice));
}

static void show(const char *title) {
    float got[4];
    CHECK(cudaMemcpy(got, data, sizeof got, cudaMemcpyDeviceToHost));
    printf("%s: %g %g %g %g\n", title, got[0], got[1], got[2], got[3]);
    refill();
}

int main(void) {
    const float gain = 3, offsets[4] = {10, 20, 30, 40};
    void *address;
    size_t size_bytes;
    refill();
    CHECK(AMPLIFIED(NULL, data, 4));
    show("at first");

#ifdef KEY
    CHECK(cudaMemcpyToSymbol(KEY(gain), &gain, sizeof gain, 0, cudaMemcpyHostToDevice));
    CHECK(cudaMemcpyToSymbol(KEY(offsets), offsets, sizeof offsets, 0, cudaMemcpyHostToDevice));
#else
    CHECK(VARIABLE("gain", &address, NULL));
    CHECK(cudaMemcpy(address, &gain, sizeof gain, cudaMemcpyHostToDevice));
    CHECK(VARIABLE("offsets", &address, NULL));
    CHECK(cudaMemcpy(address, offsets, sizeof offsets, cudaMemcpyHostToDevice));
#endif
    CHECK(AMPLIFIED(NULL, data + 1, 3));
    show("unaligned");
#ifdef KERNEL
    CHECK(cudaLaunchKernel(KERNEL, (dim3){1, 1, 1}, (dim3){32, 1, 1}, (void *[]){&data}, 0, NULL));
#else
    CHECK(BOOSTED(NULL, data));
#endif
    show("boosted");

    CHECK(VARIABLE("calls", &address, &size_bytes));
    printf("calls: %d in %zu bytes\n", *(int *)address, size_bytes);
    CHECK(cudaGetLastError());
    return 0;
}
