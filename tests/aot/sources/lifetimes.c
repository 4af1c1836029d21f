/* Calls the kernel `doubled` of programs.py in a captured graph, from a new thread, and after a reset of the device. */
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

#define CHECK(action) do { int status = (action); if (status) { \
    printf("%s: %d %s\n", #action, status, kernels_last_error()); exit(1); } } while (0)

static float *data;

static void start(float value) {
    CHECK(cudaMalloc((void **)&data, 256));
    CHECK(cudaMemcpy(data, &value, sizeof value, cudaMemcpyHostToDevice));
}

static void *call(void *stream) {
    CHECK(kernels_doubled(stream, data, data + 4, 1));
    return NULL;
}

static void show(void) {
    float value;
    CHECK(cudaDeviceSynchronize());
    CHECK(cudaMemcpy(&value, data + 4, sizeof value, cudaMemcpyDeviceToHost));
    printf("%g ", value);
}

int main(void) {
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t runnable;
    pthread_t thread;

    start(1);
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    call(stream);
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiateWithFlags(&runnable, graph, 0));
    CHECK(cudaGraphLaunch(runnable, stream));
    show();

    start(2);
    CHECK(pthread_create(&thread, NULL, call, NULL) || pthread_join(thread, NULL));
    show();

    CHECK(cudaDeviceReset());
    start(3);
    CHECK(kernels_load());
    call(NULL);
    show();
    CHECK(cudaGetLastError());
    return 0;
}
