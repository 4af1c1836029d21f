/* A stand-in for libcuda. fake_driver.py builds it, configures it and reads its log; start there.
 *
 * It reads "<its own path>.conf" when loaded and appends one JSON line for each call to "<its own path>.log".
 * Device memory is host memory. Kernels do not run, but each launch is checked against the cubin and the device.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define ERRORS(X)                                                                                                  \
  X(INVALID_VALUE, 1) X(OUT_OF_MEMORY, 2) X(NOT_INITIALIZED, 3) X(STUB_LIBRARY, 34) X(NO_DEVICE, 100)              \
  X(INVALID_DEVICE, 101) X(INVALID_IMAGE, 200) X(INVALID_CONTEXT, 201) X(NO_BINARY_FOR_GPU, 209)                   \
  X(INVALID_HANDLE, 400) X(NOT_FOUND, 500) X(ILLEGAL_ADDRESS, 700) X(LAUNCH_OUT_OF_RESOURCES, 701)                 \
  X(LAUNCH_FAILED, 719) X(COOPERATIVE_LAUNCH_TOO_LARGE, 720) X(NOT_SUPPORTED, 801) X(SYSTEM_DRIVER_MISMATCH, 803)  \
  X(STREAM_CAPTURE_UNSUPPORTED, 900) X(INVALID_CLUSTER_SIZE, 912) X(UNKNOWN, 999)
#define AS_ENUM(name, code) name = code,
enum { ERRORS(AS_ENUM) };

typedef struct { int major, minor, sms, block_shared, sm_shared, sm_threads, sm_blocks; char name[128]; int resets; } Device;
typedef struct { Device *context; char *image; } Module;
typedef struct {
  Device *context;
  char name[512];
  int resets, count, offsets[512], sizes[512], total, max_threads, static_shared, dynamic_shared;
} Function;
typedef struct Block { char *start; size_t size; int device, owned; struct Block *next; } Block;
typedef struct { uint32_t id, padding, value[16]; } Attribute;
typedef struct { uint32_t grid[3], block[3], shared; void *stream; Attribute *attributes; uint32_t count; } Config;
typedef struct { char name[64]; int code, skip, times; } Failure;

static Device devices[16];
static Failure failures[32];
static Block *blocks;
static int version, device_count, failure_count, started, capturing, log_file = -1;
static void *captured_stream;
typedef struct Node { char *launch; struct Node *next; } Node; /* a graph is an empty node, and then one for each launch */
static Node *first_node, *last_node;
static uint64_t stream_generation;
static void (*launch_hook)(const char *);
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread Device *stack[32];
static __thread int depth;
#define CURRENT stack[depth]

/* ---- control from the tests */

void fake_fail(const char *name, int code, int skip, int times) {
  Failure *failure = &failures[failure_count++ % 32];
  *failure = (Failure){"", code, skip, times};
  snprintf(failure->name, sizeof failure->name, "%s", name);
}
void fake_capture(int on, void *stream) { capturing = on, captured_stream = stream; }
void fake_reuse_streams(void) { stream_generation++; }
void fake_on_launch(void (*hook)(const char *)) { launch_hook = hook; }
void fake_adopt(char *start, size_t size, int device, int owned) {
  Block *block = malloc(sizeof *block);
  pthread_mutex_lock(&lock);
  *block = (Block){start, size, device, owned, blocks};
  blocks = block;
  pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void configure(void) {
  Dl_info self;
  char path[4096], line[256], name[64];
  int code, record = 0;
  dladdr(&version, &self);
  snprintf(path, sizeof path, "%s.conf", self.dli_fname);
  FILE *file = fopen(path, "r");
  while (file && fgets(line, sizeof line, file)) {
    Device *d = &devices[device_count];
    sscanf(line, "version %d", &version);
    sscanf(line, "record %d", &record);
    if (sscanf(line, "fail %63s %d", name, &code) == 2) fake_fail(name, code, 0, -1);
    device_count += sscanf(line, "device %d %d %d %d %d %d %d %127[^\n]", &d->major, &d->minor, &d->sms,
                           &d->block_shared, &d->sm_shared, &d->sm_threads, &d->sm_blocks, d->name) == 8;
  }
  if (file) fclose(file);
  snprintf(path, sizeof path, "%s.log", self.dli_fname);
  if (record) log_file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
}

static void record(const char *line) {
  if (log_file >= 0 && write(log_file, line, strlen(line)) < 0) abort();
}

static void run(const char *launch) {
  record(launch);
  if (launch_hook) launch_hook(launch);
}

enum { ANY_TIME, AFTER_INIT, IN_CONTEXT };
static int enter(const char *function, int needs) {
  char name[64], line[96];
  if (log_file >= 0 || failure_count) {
    snprintf(name, sizeof name, "%.*s", (int)strcspn(function, "_"), function);
    snprintf(line, sizeof line, "{\"call\": \"%s\"}\n", name);
    record(line);
  }
  for (Failure *f = failures; f < failures + 32 && f < failures + failure_count; f++)
    if (f->times && !strcmp(f->name, name) && f->skip-- <= 0) return f->times--, f->code;
  return needs >= AFTER_INIT && !started ? NOT_INITIALIZED : needs == IN_CONTEXT && !CURRENT ? INVALID_CONTEXT : 0;
}
#define ENTER(needs) do { int status = enter(__func__, needs); if (status) return status; } while (0)
#define REQUIRE(condition, error) do { if (!(condition)) return error; } while (0)
#define DEVICE(ordinal) ENTER(AFTER_INIT); REQUIRE(ordinal >= 0 && ordinal < device_count, INVALID_DEVICE)

/* ---- devices and contexts */

#define AS_CASE(name, code) case code: return *text = "CUDA_ERROR_" #name, 0;
int cuGetErrorName(int code, const char **text) {
  switch (code) { ERRORS(AS_CASE) }
  return *text = NULL, INVALID_VALUE;
}
int cuGetErrorString(int code, const char **text) { return *text = code ? "the stand-in refused" : "no error", 0; }
int cuDriverGetVersion(int *out) { ENTER(ANY_TIME); return *out = version, 0; }
int cuInit(unsigned flags) {
  ENTER(ANY_TIME);
  REQUIRE(!flags, INVALID_VALUE);
  REQUIRE(device_count, NO_DEVICE);
  return started = 1, 0;
}
int cuDeviceGetCount(int *out) { ENTER(AFTER_INIT); return *out = device_count, 0; }
int cuDeviceGet(int *out, int n) { DEVICE(n); return *out = n, 0; }
int cuDeviceGetName(char *out, int size, int n) { DEVICE(n); return snprintf(out, size, "%s", devices[n].name), 0; }
int cuDeviceTotalMem_v2(size_t *out, int n) { DEVICE(n); return *out = 80ull << 30, 0; }
int cuDeviceGetAttribute(int *out, int which, int n) {
  DEVICE(n);
  Device *d = &devices[n];
  int known[][2] = {{1, 1024}, {8, 48 << 10}, {10, 32}, {16, d->sms}, {38, 50 << 20}, {39, d->sm_threads},
                    {75, d->major}, {76, d->minor}, {81, d->sm_shared}, {95, 1}, {97, d->block_shared},
                    {106, d->sm_blocks}, {120, d->major >= 9}};
  for (size_t i = 0; i < sizeof known / sizeof *known; i++)
    if (known[i][0] == which) return *out = known[i][1], 0;
  return INVALID_VALUE;
}
static int is_context(Device *d) { return d >= devices && d < devices + device_count; }
int cuDevicePrimaryCtxRetain(Device **out, int n) { DEVICE(n); return *out = &devices[n], 0; }
int cuDevicePrimaryCtxRelease_v2(int n) { DEVICE(n); return 0; }
int cuCtxGetCurrent(Device **out) { ENTER(AFTER_INIT); return *out = CURRENT, 0; }
int cuCtxSetCurrent(Device *d) { ENTER(AFTER_INIT); REQUIRE(!d || is_context(d), INVALID_CONTEXT); return CURRENT = d, 0; }
int cuCtxPushCurrent_v2(Device *d) {
  ENTER(AFTER_INIT);
  REQUIRE(is_context(d) && depth < 31, INVALID_CONTEXT);
  return stack[++depth] = d, 0;
}
int cuCtxPopCurrent_v2(Device **out) {
  ENTER(IN_CONTEXT);
  if (out) *out = CURRENT;
  CURRENT = NULL;
  return depth -= depth > 0, 0;
}
int cuCtxGetDevice(int *out) { ENTER(IN_CONTEXT); return *out = CURRENT - devices, 0; }
int cuCtxGetId(Device *d, uint64_t *out) { ENTER(AFTER_INIT); return *out = 100 * d->resets + (d - devices) + 1, 0; }
int cuDevicePrimaryCtxReset_v2(int n) { DEVICE(n); return devices[n].resets++, 0; }
int cuCtxSynchronize(void) { ENTER(IN_CONTEXT); return capturing ? STREAM_CAPTURE_UNSUPPORTED : 0; }

/* ---- streams and events */

static __thread int capture_mode;
int cuThreadExchangeStreamCaptureMode(int *mode) {
  ENTER(AFTER_INIT);
  int before = capture_mode;
  return capture_mode = *mode, *mode = before, 0;
}
static int is_captured(void *stream) { return capturing && stream == captured_stream; }
int cuStreamCreate(void **out, unsigned flags) { ENTER(IN_CONTEXT); return *out = malloc(1), 0; }
int cuStreamDestroy_v2(void *stream) { ENTER(AFTER_INIT); return free(stream), 0; }
int cuStreamGetId(void *stream, uint64_t *out) {
  ENTER(IN_CONTEXT);
  return *out = (uintptr_t)stream + (stream_generation << 48), is_captured(stream) ? STREAM_CAPTURE_UNSUPPORTED : 0;
}
int cuStreamSynchronize(void *stream) { ENTER(IN_CONTEXT); return is_captured(stream) ? STREAM_CAPTURE_UNSUPPORTED : 0; }
int cuStreamIsCapturing(void *stream, int *out) { ENTER(IN_CONTEXT); return *out = is_captured(stream), 0; }
int cuStreamBeginCapture_v2(void *stream, int mode) {
  ENTER(IN_CONTEXT);
  REQUIRE(stream && !capturing, STREAM_CAPTURE_UNSUPPORTED);
  return first_node = last_node = calloc(1, sizeof(Node)), fake_capture(1, stream), 0;
}
int cuStreamEndCapture(void *stream, Node **out) {
  ENTER(IN_CONTEXT);
  REQUIRE(last_node && is_captured(stream), INVALID_VALUE);
  return *out = first_node, last_node = NULL, fake_capture(0, NULL), 0;
}
int cuGraphInstantiateWithFlags(Node **out, Node *graph, uint64_t flags) { ENTER(IN_CONTEXT); return *out = graph, 0; }
int cuGraphLaunch(Node *graph, void *stream) {
  ENTER(IN_CONTEXT);
  while ((graph = graph->next)) run(graph->launch);
  return 0;
}
int cuStreamWaitEvent(void *stream, double *event, unsigned flags) { ENTER(IN_CONTEXT); return event ? 0 : INVALID_HANDLE; }
int cuEventCreate(double **out, unsigned flags) { ENTER(IN_CONTEXT); return *out = calloc(1, sizeof **out), 0; }
int cuEventDestroy_v2(double *event) { ENTER(AFTER_INIT); return free(event), 0; }
int cuEventSynchronize(double *event) { ENTER(AFTER_INIT); return event ? 0 : INVALID_HANDLE; }
int cuEventRecord(double *event, void *stream) {
  ENTER(IN_CONTEXT);
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return *event = now.tv_sec * 1e3 + now.tv_nsec / 1e6, 0;
}
int cuEventElapsedTime(float *out, double *start, double *end) {
  ENTER(AFTER_INIT);
  REQUIRE(*start && *end, INVALID_HANDLE);
  return *out = *end - *start, 0;
}

/* ---- memory */

static Block *holder(const char *address, size_t size) {
  Block *b = blocks;
  while (b && !(address >= b->start && address + size <= b->start + b->size)) b = b->next;
  return b;
}
static int allocate(char **out, size_t size) {
  REQUIRE(size, INVALID_VALUE);
  REQUIRE(size < 1ull << 32 && !posix_memalign((void **)out, 256, size), OUT_OF_MEMORY);
  memset(*out, 0xCD, size); /* fresh device memory is not zero */
  return fake_adopt(*out, size, CURRENT - devices, 1), 0;
}
static int release(char *address) {
  Block *block = holder(address, 1);
  REQUIRE(block && block->start == address && block->owned, INVALID_VALUE);
  block->start = NULL, block->size = 0;
  return free(address), 0;
}
static int fill(char *address, uint32_t value, size_t count, size_t width) {
  REQUIRE(holder(address, count * width) && (uintptr_t)address % width == 0, INVALID_VALUE);
  for (size_t i = 0; i < count; i++) memcpy(address + i * width, &value, width);
  return 0;
}
static int copy(char *to, char *from, size_t size, int valid) { return valid ? (memmove(to, from, size), 0) : INVALID_VALUE; }
int cuMemAlloc_v2(char **out, size_t size) { ENTER(IN_CONTEXT); return capturing && capture_mode != 2 ? STREAM_CAPTURE_UNSUPPORTED : allocate(out, size); }
int cuMemAllocAsync(char **out, size_t size, void *stream) { ENTER(IN_CONTEXT); return allocate(out, size); }
int cuMemFree_v2(char *address) { ENTER(AFTER_INIT); return capturing && capture_mode != 2 ? STREAM_CAPTURE_UNSUPPORTED : release(address); }
int cuMemFreeAsync(char *address, void *stream) { ENTER(IN_CONTEXT); return release(address); }
int cuMemsetD8_v2(char *to, uint8_t value, size_t n) { ENTER(IN_CONTEXT); return fill(to, value, n, 1); }
int cuMemsetD8Async(char *to, uint8_t value, size_t n, void *stream) { ENTER(IN_CONTEXT); return fill(to, value, n, 1); }
int cuMemsetD32_v2(char *to, uint32_t value, size_t n) { ENTER(IN_CONTEXT); return fill(to, value, n, 4); }
int cuMemsetD32Async(char *to, uint32_t value, size_t n, void *stream) { ENTER(IN_CONTEXT); return fill(to, value, n, 4); }
int cuMemcpyHtoD_v2(char *to, char *from, size_t n) { ENTER(IN_CONTEXT); return copy(to, from, n, !!holder(to, n)); }
int cuMemcpyDtoH_v2(char *to, char *from, size_t n) { ENTER(IN_CONTEXT); return copy(to, from, n, !!holder(from, n)); }
int cuMemcpyDtoDAsync_v2(char *to, char *from, size_t n, void *stream) {
  ENTER(IN_CONTEXT);
  return copy(to, from, n, holder(to, n) && holder(from, n));
}
static int describe(void *out, int which, Block *block) {
  REQUIRE(which == 2 || which == 8 || which == 9, INVALID_VALUE);
  return *(int *)out = which == 2 ? 2 * !!block : which == 8 ? 0 : block ? block->device : -2, 0;
}
int cuPointerGetAttribute(void *out, int which, char *address) {
  ENTER(AFTER_INIT);
  return holder(address, 1) ? describe(out, which, holder(address, 1)) : INVALID_VALUE;
}
int cuPointerGetAttributes(unsigned count, int *which, void **out, char *address) {
  ENTER(AFTER_INIT);
  for (unsigned i = 0; i < count; i++) REQUIRE(!describe(out[i], which[i], holder(address, 1)), INVALID_VALUE);
  return 0;
}

/* ---- modules */

static Elf64_Shdr *section(char *image, const char *prefix, const char *name) {
  Elf64_Ehdr *header = (Elf64_Ehdr *)image;
  Elf64_Shdr *all = (Elf64_Shdr *)(image + header->e_shoff);
  for (int i = 0; i < header->e_shnum; i++) {
    char *found = image + all[header->e_shstrndx].sh_offset + all[i].sh_name;
    if (!strncmp(found, prefix, strlen(prefix)) && !strcmp(found + strlen(prefix), name)) return &all[i];
  }
  return NULL;
}
/* The newest cubin of a fatbin that the current device runs. PTX is never chosen, since nothing here compiles it. */
static const char *best_cubin(const char *fatbin) {
  typedef struct { uint16_t kind, version; uint32_t header; uint64_t size; uint32_t unread[3], sm, name[2]; uint64_t flags; } Entry;
  const Entry *best = NULL;
  for (const char *at = fatbin + 16, *end = at + *(uint64_t *)(fatbin + 8); at < end;) {
    const Entry *entry = (const Entry *)at;
    int minor = entry->sm % 10, runs = entry->flags & 0x100000 ? minor == CURRENT->minor : minor <= CURRENT->minor;
    if (entry->kind == 2 && (int)entry->sm / 10 == CURRENT->major && runs && (!best || entry->sm >= best->sm)) best = entry;
    at += entry->header + entry->size;
  }
  return best ? (const char *)best + best->header : NULL;
}
int cuModuleLoadData(Module **out, const char *image) {
  ENTER(IN_CONTEXT);
  if (!strncmp(image, "\x50\xED\x55\xBA", 4)) REQUIRE(image = best_cubin(image), NO_BINARY_FOR_GPU);
  REQUIRE(!strncmp(image, ELFMAG, SELFMAG), INVALID_IMAGE);
  Elf64_Ehdr *header = (Elf64_Ehdr *)image;
  int new_format = header->e_ident[EI_ABIVERSION] >= 8, sm = header->e_flags >> (new_format ? 8 : 0) & 255;
  REQUIRE(!(new_format && sm < 100 && version < 13000), INVALID_IMAGE);
  REQUIRE(sm / 10 == CURRENT->major && sm % 10 <= CURRENT->minor, NO_BINARY_FOR_GPU);
  size_t size = header->e_shoff + header->e_shnum * sizeof(Elf64_Shdr); /* the section table follows the sections */
  *out = malloc(sizeof **out);
  **out = (Module){CURRENT, memcpy(malloc(size), image, size)};
  return 0;
}
int cuModuleUnload(Module *module) { ENTER(IN_CONTEXT); return free(module->image), free(module), 0; }
int cuModuleGetFunction(Function **out, Module *module, const char *name) {
  ENTER(IN_CONTEXT);
  Elf64_Shdr *info = section(module->image, ".nv.info.", name), *shared = section(module->image, ".nv.shared.", name);
  REQUIRE(info, NOT_FOUND);
  Function *f = *out = calloc(1, sizeof *f);
  f->context = module->context, f->resets = f->context->resets, f->max_threads = 1024;
  snprintf(f->name, sizeof f->name, "%s", name);
  /* From 9.0 the section counts the kilobyte that the driver keeps for each block. */
  f->static_shared = shared ? shared->sh_size - (f->context->major >= 9 && shared->sh_size >= 1024 ? 1024 : 0) : 0;
  f->dynamic_shared = (48 << 10) - f->static_shared;
  /* Each record is a format, a tag and 16 bits; in format 4 those count the bytes that follow. */
  for (uint8_t *at = (uint8_t *)module->image + info->sh_offset, *end = at + info->sh_size; at < end;) {
    uint16_t *halves = (uint16_t *)at;
    uint32_t *words = (uint32_t *)at;
    if (at[1] == 0x05) f->max_threads = words[1] * words[2] * words[3];
    if (at[1] == 0x19) f->total = halves[1];
    if ((at[1] == 0x17 || at[1] == 0x45) && halves[4] < 512)
      f->count++, f->offsets[halves[4]] = halves[5], f->sizes[halves[4]] = at[1] == 0x17 ? words[3] >> 18 : halves[6];
    at += 4 + (at[0] == 4 ? halves[1] : 0);
  }
  return 0;
}
int cuModuleGetGlobal_v2(char **address, size_t *size, Module *module, const char *name) { /* always starts as zeros */
  ENTER(IN_CONTEXT);
  Elf64_Shdr *table = section(module->image, ".symtab", ""), *names = section(module->image, ".strtab", "");
  Elf64_Sym *symbol = (Elf64_Sym *)(module->image + table->sh_offset), *end = symbol + table->sh_size / sizeof *symbol;
  while (symbol < end && strcmp(module->image + names->sh_offset + symbol->st_name, name)) symbol++;
  REQUIRE(symbol < end, NOT_FOUND);
  if (!holder((char *)symbol->st_value, 1)) {
    symbol->st_value = (uintptr_t)calloc(1, symbol->st_size);
    fake_adopt((char *)symbol->st_value, symbol->st_size, CURRENT - devices, 0);
  }
  return *address = (char *)symbol->st_value, *size = symbol->st_size, 0;
}
int cuFuncGetParamInfo(Function *f, size_t index, size_t *offset, size_t *size) {
  ENTER(AFTER_INIT);
  REQUIRE(index < (size_t)f->count, INVALID_VALUE);
  return *offset = f->offsets[index], *size = f->sizes[index], 0;
}
int cuFuncGetAttribute(int *out, int which, Function *f) {
  ENTER(AFTER_INIT);
  return *out = which == 0 ? f->max_threads : which == 1 ? f->static_shared : which == 8 ? f->dynamic_shared : 0, 0;
}
int cuFuncSetAttribute(Function *f, int which, int value) {
  ENTER(AFTER_INIT);
  REQUIRE(which == 9 || which == 14 || (which == 8 && value + f->static_shared <= f->context->block_shared), INVALID_VALUE);
  if (which == 8) f->dynamic_shared = value;
  return 0;
}

/* ---- launches */

static int blocks_per_sm(Function *f, int threads, size_t shared) { /* registers are not counted */
  Device *d = f->context;
  if (threads > f->max_threads || shared > (size_t)f->dynamic_shared) return 0;
  int by_threads = d->sm_threads / ((threads + 31) / 32 * 32);
  int by_shared = d->sm_shared / (shared + f->static_shared + (d->major >= 8 ? 1024 : !shared));
  int least = by_threads < by_shared ? by_threads : by_shared;
  return least < d->sm_blocks ? least : d->sm_blocks;
}
static uint64_t volume(const uint32_t *extents) { return (uint64_t)extents[0] * extents[1] * extents[2]; }
static const uint32_t *attribute(const Config *c, uint32_t id) {
  for (uint32_t i = 0; i < c->count; i++)
    if (c->attributes[i].id == id && c->attributes[i].value[0]) return c->attributes[i].value;
  return NULL;
}
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *out, Function *f, int threads, size_t shared) {
  ENTER(IN_CONTEXT);
  REQUIRE(threads > 0, INVALID_VALUE);
  return *out = blocks_per_sm(f, threads, shared), 0;
}
int cuOccupancyMaxActiveClusters(int *out, Function *f, const Config *c) {
  ENTER(IN_CONTEXT);
  REQUIRE(attribute(c, 4), INVALID_CLUSTER_SIZE);
  return *out = blocks_per_sm(f, volume(c->block), c->shared) * f->context->sms / volume(attribute(c, 4)), 0;
}
static int launch(const Config *c, Function *f, char **parameters, void **extra) {
  REQUIRE(f && f->context == CURRENT && f->resets == CURRENT->resets, INVALID_HANDLE);
  REQUIRE(volume(c->grid) && c->grid[0] < 1u << 31 && c->grid[1] <= 65535 && c->grid[2] <= 65535, INVALID_VALUE);
  REQUIRE(volume(c->block) && volume(c->block) <= (uint64_t)f->max_threads && c->block[2] <= 64, INVALID_VALUE);
  REQUIRE(c->shared <= (uint32_t)f->dynamic_shared && !(parameters && extra), INVALID_VALUE);
  const uint32_t *cluster = attribute(c, 4);
  for (int axis = 0; cluster && axis < 3; axis++)
    REQUIRE(CURRENT->major >= 9 && cluster[axis] && c->grid[axis] % cluster[axis] == 0, INVALID_CLUSTER_SIZE);
  uint64_t resident = blocks_per_sm(f, volume(c->block), c->shared) * CURRENT->sms;
  REQUIRE(!attribute(c, 2) || volume(c->grid) <= resident, COOPERATIVE_LAUNCH_TOO_LARGE);
  char *packed = NULL;
  size_t packed_size = 0;
  for (void **item = extra; item && *item; item += 2) {
    if (*item == (void *)1) packed = item[1];
    if (*item == (void *)2) packed_size = *(size_t *)item[1];
  }
  REQUIRE(parameters || !f->count || (packed && packed_size), INVALID_VALUE);
  REQUIRE(!extra || packed_size == (size_t)f->total, LAUNCH_OUT_OF_RESOURCES);
  if (log_file < 0 && !launch_hook) return 0;

  char *line;
  size_t length;
  FILE *text = open_memstream(&line, &length);
  fprintf(text, "{\"function\": \"%s\", \"device\": %d, \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], ", f->name,
          (int)(CURRENT - devices), c->grid[0], c->grid[1], c->grid[2], c->block[0], c->block[1], c->block[2]);
  fprintf(text, "\"shared_bytes\": %u, \"stream\": %zu, \"via_extra\": %s, \"attributes\": [", c->shared,
          (size_t)c->stream, extra ? "true" : "false");
  for (Attribute *a = c->attributes; a < c->attributes + c->count; a++)
    fprintf(text, "%s[%u, %u, %u, %u]", a > c->attributes ? ", " : "", a->id, a->value[0], a->value[1], a->value[2]);
  fprintf(text, "], \"parameters\": [");
  for (int i = 0; i < f->count; i++) {
    uint8_t *bytes = (uint8_t *)(parameters ? parameters[i] : packed + f->offsets[i]);
    fprintf(text, i ? ", \"" : "\"");
    for (int j = 0; j < f->sizes[i]; j++) fprintf(text, "%02x", bytes[j]);
    fprintf(text, "\"");
  }
  fprintf(text, "]}\n");
  fclose(text);
  if (!last_node || !is_captured(c->stream)) return run(line), free(line), 0;
  last_node->next = calloc(1, sizeof(Node));
  last_node = last_node->next;
  return last_node->launch = line, 0;
}
int cuLaunchKernelEx(const Config *c, Function *f, char **parameters, void **extra) {
  ENTER(IN_CONTEXT);
  return launch(c, f, parameters, extra);
}
#define SHAPE unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared, void *stream
int cuLaunchKernel(Function *f, SHAPE, char **parameters, void **extra) {
  ENTER(IN_CONTEXT);
  return launch(&(Config){{gx, gy, gz}, {bx, by, bz}, shared, stream, NULL, 0}, f, parameters, extra);
}
int cuLaunchCooperativeKernel(Function *f, SHAPE, char **parameters) {
  ENTER(IN_CONTEXT);
  return launch(&(Config){{gx, gy, gz}, {bx, by, bz}, shared, stream, &(Attribute){2, 0, {1}}, 1}, f, parameters, NULL);
}

/* ---- tensor maps: the rules are those of cuda.h; the encoding is this file's own, read back by TensorMap.decode */

typedef struct { uint64_t address, flags, dims[5], strides[4]; uint16_t box[5]; uint8_t type, rank, swizzle, l2, fill; } Map;
int cuTensorMapEncodeTiled(Map *map, unsigned type, unsigned rank, uint64_t address, const uint64_t *dims,
                           const uint64_t *strides, const uint32_t *box, const uint32_t *steps, unsigned interleave,
                           unsigned swizzle, unsigned l2, unsigned fill) {
  ENTER(IN_CONTEXT);
  static const unsigned element_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  REQUIRE(CURRENT->major >= 9, NOT_SUPPORTED);
  REQUIRE(map && (uintptr_t)map % 64 == 0 && address && address % 16 == 0 && rank >= 1 && rank <= 5, INVALID_VALUE);
  REQUIRE(type <= 12 && !interleave && swizzle <= 3 && l2 <= 3 && fill <= (type >= 6), INVALID_VALUE);
  for (unsigned i = 0; i < rank; i++) {
    REQUIRE(dims[i] >= 1 && dims[i] <= 1ull << 32 && box[i] >= 1 && box[i] <= 256, INVALID_VALUE);
    REQUIRE(steps[i] >= 1 && steps[i] <= 8, INVALID_VALUE);
    REQUIRE(!i || (strides[i - 1] % 16 == 0 && strides[i - 1] < 1ull << 40), INVALID_VALUE);
  }
  unsigned row_bytes = box[0] * element_bytes[type];
  REQUIRE(row_bytes % 16 == 0 && (!swizzle || row_bytes <= 16u << swizzle), INVALID_VALUE);
  memset(map, 0, 128);
  map->address = address, map->flags = 1 << 21;
  map->type = type, map->rank = rank, map->swizzle = swizzle, map->l2 = l2, map->fill = fill;
  for (unsigned i = 0; i < rank; i++) map->dims[i] = dims[i], map->box[i] = box[i];
  memcpy(map->strides, strides, (rank - 1) * sizeof *strides);
  return 0;
}
