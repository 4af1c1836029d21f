/* ---- Errors, and the driver, which is opened at the first call */

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TW_HELPER static inline __attribute__((unused))
#define TW_TRY(action) do { const int tw_status = (action); if (tw_status) return tw_status; } while (0)
#define TW_CUDA(name, ...) TW_TRY(tw_checked(tw_driver.name(__VA_ARGS__), #name))

/* Every integer of a plan, since sizes multiply without wrapping. */
__extension__ typedef __int128 tw_int;
__extension__ typedef unsigned __int128 tw_bits;

enum { TW_OUT_OF_MEMORY = 2, TW_UNKNOWN_FUNCTION = 98, TW_NO_BINARY = 209, TW_NOT_FOUND = 500 };

typedef struct { uint32_t id, padding, value[16]; } tw_attribute;
typedef struct {
    uint32_t grid[3], block[3], shared_bytes;
    void *stream;
    const tw_attribute *attributes;
    uint32_t attribute_count;
} tw_config;
typedef struct __attribute__((aligned(128))) { uint64_t words[16]; } tw_map;

/* Each call, the suffix of its symbol, whether every supported driver has it, and its parameters. */
#define TW_DRIVER_CALLS(X)                                                         \
    X(cuInit, "", 1, unsigned)                                                     \
    X(cuDriverGetVersion, "", 1, int *)                                            \
    X(cuGetErrorName, "", 1, int, const char **)                                   \
    X(cuDeviceGet, "", 1, int *, int)                                              \
    X(cuDeviceGetAttribute, "", 1, int *, int, int)                                \
    X(cuDevicePrimaryCtxRetain, "", 1, void **, int)                               \
    X(cuCtxGetCurrent, "", 1, void **)                                             \
    X(cuCtxSetCurrent, "", 1, void *)                                              \
    X(cuCtxGetDevice, "", 1, int *)                                                \
    X(cuCtxGetId, "", 0, void *, uint64_t *)                                       \
    X(cuModuleLoadData, "", 1, void **, const void *)                              \
    X(cuModuleGetFunction, "", 1, void **, void *, const char *)                   \
    X(cuModuleGetGlobal, "_v2", 1, void **, size_t *, void *, const char *)        \
    X(cuFuncSetAttribute, "", 1, void *, int, int)                                 \
    X(cuOccupancyMaxActiveBlocksPerMultiprocessor, "", 1, int *, void *, int, size_t) \
    X(cuLaunchKernelEx, "", 1, const tw_config *, void *, void **, void **)        \
    X(cuMemAlloc, "_v2", 1, uint64_t *, size_t)                                    \
    X(cuMemAllocAsync, "", 1, uint64_t *, size_t, void *)                          \
    X(cuMemFreeAsync, "", 1, uint64_t, void *)                                     \
    X(cuMemcpyDtoDAsync, "_v2", 1, uint64_t, uint64_t, size_t, void *)             \
    X(cuMemsetD8Async, "", 1, uint64_t, unsigned char, size_t, void *)             \
    X(cuStreamCreate, "", 1, void **, unsigned)                                    \
    X(cuStreamDestroy, "_v2", 1, void *)                                           \
    X(cuStreamSynchronize, "", 1, void *)                                          \
    X(cuStreamIsCapturing, "", 1, void *, int *)                                   \
    X(cuStreamGetId, "", 0, void *, uint64_t *)                                    \
    X(cuThreadExchangeStreamCaptureMode, "", 1, int *)                             \
    X(cuTensorMapEncodeTiled, "", 0, tw_map *, int, uint32_t, uint64_t, const uint64_t *, const uint64_t *, \
      const uint32_t *, const uint32_t *, int, int, int, int)

#define TW_AS_MEMBER(name, suffix, required, ...) int (*name)(__VA_ARGS__);
static struct tw_driver { TW_DRIVER_CALLS(TW_AS_MEMBER) int version; char problem[256]; } tw_driver;
static __thread char tw_message[512];

__attribute__((format(printf, 2, 3))) static int tw_fail(int status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(tw_message, sizeof tw_message, format, values);
    va_end(values);
    return status;
}

static const char *tw_error_name(int result) {
    const char *name = NULL;
    return tw_driver.cuGetErrorName(result, &name) || !name ? "CUDA error" : name;
}

static int tw_checked(int result, const char *action) {
    if (!result) return TILEWRIGHT_SUCCESS;
    return tw_fail(result == TW_OUT_OF_MEMORY ? TILEWRIGHT_ERROR_MEMORY : TILEWRIGHT_ERROR_CUDA,
                   "%s failed with %s (%d)", action, tw_error_name(result), result);
}

static void tw_open_driver(void) {
#define TW_AS_NAME(name, suffix, required, ...) #required #name suffix "\0"
    const char *entry = TW_DRIVER_CALLS(TW_AS_NAME);
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) {
        snprintf(tw_driver.problem, sizeof tw_driver.problem, "no NVIDIA driver: %s", dlerror());
        return;
    }
    for (char *member = (char *)&tw_driver; *entry; entry += strlen(entry) + 1, member += sizeof(void *)) {
        void *symbol = dlsym(library, entry + 1);
        if (!symbol && *entry == '1') {
            snprintf(tw_driver.problem, sizeof tw_driver.problem, "the NVIDIA driver is too old: it has no %.64s", entry + 1);
            return;
        }
        memcpy(member, &symbol, sizeof symbol);
    }
    int result = tw_driver.cuInit(0);
    if (result || (result = tw_driver.cuDriverGetVersion(&tw_driver.version)))
        snprintf(tw_driver.problem, sizeof tw_driver.problem, "cuInit failed with %s (%d)", tw_error_name(result), result);
}

/* ---- What the generated tables hold, and what is kept for each context */

/* Architectures by preference, each with the compute capabilities that can run it. */
typedef struct { int arch, lowest, highest; } tw_choice;

/* A kernel or a variable of a fatbin. `key` is what the CUDA runtime knows it by. */
typedef struct { const char *name; int module; void *key; } tw_symbol;

/* One launch of a plan. */
typedef struct {
    tw_symbol symbol;
    int kernel, arch;
    uint32_t threads, shared_bytes, is_cooperative, is_ordinary_in_graphs, attribute_count;
    const tw_attribute *attributes;
} tw_site;

typedef struct { tw_symbol symbol; const char *public_name; size_t size_bytes; int is_managed; } tw_variable;

typedef struct tw_counters {
    struct tw_counters *next;
    const void *plan, *stream;
    uint64_t stream_id, address;
} tw_counters;

/* No array may be empty, so each has a spare element. */
typedef struct tw_context {
    struct tw_context *next;
    uint64_t id, zeros, zeros_end;
    int capability, sm_count, shared_limit_bytes;
    tw_counters *counters;
    void *modules[TW_MODULES + 1], *functions[TW_SITES + 1];
    int resident_blocks[TW_SITES + 1];
    const tw_choice *chosen[TW_KERNELS + 1];
} tw_context;
