/* Greedy decoding with no Python: `llama weights.bin COUNT ID...` prints the ids of the next COUNT tokens.
 *
 * export.py writes what it includes, and shows how to build it. It needs only the NVIDIA driver.
 */
#define _POSIX_C_SOURCE 200809L
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "llama.h"
#include "model.h"

/* The driver's calls, declared here and found when it runs, so that building needs nothing of CUDA. */
int cuGetErrorName(int result, const char **name);
int cuMemAlloc_v2(void **address, size_t bytes);
int cuMemsetD8_v2(void *address, unsigned char value, size_t bytes);
int cuMemcpyHtoD_v2(void *device, const void *host, size_t bytes);
int cuMemcpyDtoH_v2(void *host, const void *device, size_t bytes);
int cuStreamCreate(void **stream, unsigned flags);
int cuStreamBeginCapture_v2(void *stream, int mode);
int cuStreamEndCapture(void *stream, void **captured);
int cuGraphInstantiateWithFlags(void **graph, void *captured, unsigned long long flags);
int cuGraphLaunch(void *graph, void *stream);
int cuCtxSynchronize(void);

#define REQUIRE(condition, ...) do { \
    if (!(condition)) { fprintf(stderr, "error: " __VA_ARGS__); fputc('\n', stderr); exit(1); } } while (0)
#define KERNELS(call) REQUIRE((call) == TILEWRIGHT_SUCCESS, "%s", llama_last_error())
#define FIND(name) ((__typeof__(name) *)dlsym(driver, #name))
#define DRIVER(name, ...) check_driver(FIND(name)(__VA_ARGS__), #name)

static void *driver;

static void check_driver(int result, const char *call) {
    const char *name = NULL;
    if (result) FIND(cuGetErrorName)(result, &name);
    REQUIRE(!result, "%s failed with %s", call, name ? name : "an unknown error");
}

static void *zeros(size_t bytes) {
    void *address;
    DRIVER(cuMemAlloc_v2, &address, bytes);
    DRIVER(cuMemsetD8_v2, address, 0, bytes);
    return address;
}

static char *read_weights(const char *path) {
    static char piece[1 << 24];
    FILE *file = fopen(path, "rb");
    REQUIRE(file, "cannot open %s", path);
    REQUIRE(!fseek(file, 0, SEEK_END) && ftell(file) == WEIGHTS_BYTES,
            "%s does not have the %ld bytes of the model that this program was built for", path, WEIGHTS_BYTES);
    rewind(file);
    char *weights = zeros(WEIGHTS_BYTES);
    for (size_t done = 0, bytes; done < WEIGHTS_BYTES; done += bytes) {
        REQUIRE((bytes = fread(piece, 1, sizeof piece, file)), "cannot read %s", path);
        DRIVER(cuMemcpyHtoD_v2, weights + done, piece, bytes);
    }
    fclose(file);
    return weights;
}

static long number(const char *text, const char *what, long low, long high) {
    char *end;
    const long value = strtol(text, &end, 10);
    REQUIRE(*text && !*end && low <= value && value <= high, "%s must be from %ld to %ld, not '%s'", what, low, high, text);
    return value;
}

/* Once the GPU has caught up. */
static double seconds(void) {
    struct timespec now;
    check_driver(FIND(cuCtxSynchronize)(), "cuCtxSynchronize");
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
    static int32_t ids[CONTEXT + 1];
    REQUIRE(argc > 3, "usage: %s weights.bin COUNT ID...", argv[0]);
    const long given = argc - 3, count = number(argv[2], "the count", 1, INT32_MAX);
    REQUIRE(given + count - 1 <= CONTEXT, "a prompt of %ld tokens and %ld more are too long for the cache of %ld: "
            "ask for fewer, or export with a larger --context", given, count, CONTEXT);
    for (long at = 0; at <= CONTEXT; at++) ids[at] = at < given ? number(argv[3 + at], "a token", 0, VOCABULARY - 1) : -1;

    KERNELS(llama_load()); /* which also makes the GPU's context current */
    driver = dlopen("libcuda.so.1", RTLD_NOW);
    char *weights = read_weights(argv[1]);
    void *cache = zeros(CACHE_BYTES), *logits = zeros(VOCABULARY * sizeof(float));
    void *tokens = zeros(sizeof ids), *position = zeros(sizeof(int32_t));
    DRIVER(cuMemcpyHtoD_v2, tokens, ids, sizeof ids);

    /* The position is on the GPU, so every token is the same launches: one graph. */
    void *stream, *captured, *graph;
    DRIVER(cuStreamCreate, &stream, 0);
    DRIVER(cuStreamBeginCapture_v2, stream, 0);
#define AT(name) (void *)(weights + name##_AT)
    KERNELS(llama_forward(stream, AT(EMBEDDING), AT(GAINS), AT(QKV), AT(OUT), AT(GATE_UP), AT(DOWN), AT(HEAD),
                          AT(TURNS), cache, logits, tokens, position));
    KERNELS(llama_choose(stream, logits, tokens, position));
    DRIVER(cuStreamEndCapture, stream, &captured);
    DRIVER(cuGraphInstantiateWithFlags, &graph, captured, 0);

    const double began = seconds();
    const long steps = given + count - 1;
    for (long step = 0; step < steps; step++) DRIVER(cuGraphLaunch, graph, stream);
    fprintf(stderr, "%.1f us a token\n", (seconds() - began) / steps * 1e6);

    DRIVER(cuMemcpyDtoH_v2, ids, tokens, sizeof ids);
    for (long at = given; at <= steps; at++) printf("%d%c", ids[at], at < steps ? ' ' : '\n');
    return 0;
}
