// Device code that kernels in tests/aot/programs.py link with: a function, and a variable of each kind.
__device__ float gain = 2;
__constant__ float offsets[4];
__managed__ int calls;

__device__ float amplify(float x, int lane) {
    atomicAdd(&calls, 1);
    return x * gain + offsets[lane % 4];
}

extern "C" __device__ float leaky(float x) { return x < 0 ? x / 4 : x; }
