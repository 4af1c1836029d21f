/* A stand-in for libcudart, on top of the stand-in driver. fake_runtime.py builds it and reads its log.
 *
 * It holds registration to the real protocol, and aborts on a breach. It serves one thread.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { int32_t magic, version; const uint32_t *image; } Descriptor;
typedef struct { const void *image; int is_open, is_gone; void *modules[16]; } Fatbin;
typedef struct { Fatbin *fatbin; const void *key; const char *name; int is_managed; } Symbol;
typedef struct { unsigned x, y, z; } Dim;

static Fatbin fatbins[64];
static Symbol symbols[1024];
static int fatbin_count, symbol_count, last_error;

#define DRIVER(name) ((int (*)())dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))
#define TRY(action) do { int status = (action); if (status) return last_error = status; } while (0)

static void record(const char *call, Fatbin *fatbin, const char *name, size_t size, int is_constant) {
  FILE *log = fopen(getenv("FAKE_RUNTIME_LOG"), "a");
  fprintf(log, "[\"%s\", %d, \"%s\", %zu, %d]\n", call, (int)(fatbin - fatbins), name, size, is_constant);
  fclose(log);
}

Fatbin *__cudaRegisterFatBinary(Descriptor *descriptor) {
  assert(descriptor->magic == 0x466243B1 && descriptor->version == 1);
  assert(*descriptor->image == 0xBA55ED50 && (uintptr_t)descriptor->image % 8 == 0);
  Fatbin *fatbin = &fatbins[fatbin_count++];
  *fatbin = (Fatbin){descriptor->image, 1};
  return record("fatbin", fatbin, "", 0, 0), fatbin;
}
static void add(const char *call, Fatbin *fatbin, const void *key, const char *name, size_t size, int is_constant) {
  assert(fatbin->is_open && key);
  for (Symbol *other = symbols; other < symbols + symbol_count; other++) assert(other->key != key);
  symbols[symbol_count++] = (Symbol){fatbin, key, name, !strcmp(call, "managed")};
  record(call, fatbin, name, size, is_constant);
}
void __cudaRegisterFunction(Fatbin *fatbin, void *key, char *function, char *name, int limit) {
  assert(limit == -1 && !strcmp(function, name));
  add("function", fatbin, key, name, 0, 0);
}
void __cudaRegisterVar(Fatbin *fatbin, void *key, char *address, char *name, int is_extern, size_t size, int is_constant) {
  add("variable", fatbin, key, name, size, is_constant);
}
void __cudaRegisterManagedVar(Fatbin *fatbin, void *key, char *address, char *name, int is_extern, size_t size) {
  add("managed", fatbin, key, name, size, 0);
}
void __cudaRegisterFatBinaryEnd(Fatbin *fatbin) {
  assert(fatbin->is_open--);
  record("end", fatbin, "", 0, 0);
}
void __cudaUnregisterFatBinary(Fatbin *fatbin) {
  assert(!fatbin->is_open && !fatbin->is_gone++);
  record("unregister", fatbin, "", 0, 0);
}

int cudaSetDevice(int device) {
  void *context;
  TRY(DRIVER(cuInit)(0));
  TRY(DRIVER(cuDevicePrimaryCtxRetain)(&context, device));
  return DRIVER(cuCtxSetCurrent)(context);
}
static int current_device(void) {
  int device = 0;
  if (DRIVER(cuCtxGetDevice)(&device)) cudaSetDevice(0);
  return device;
}
static int find(const void *key, Symbol **symbol, void **module) {
  for (*symbol = symbols; *symbol < symbols + symbol_count; ++*symbol) {
    if ((*symbol)->key != key) continue;
    Fatbin *fatbin = (*symbol)->fatbin;
    void **loaded = &fatbin->modules[current_device()];
    assert(!fatbin->is_open && !fatbin->is_gone);
    if (!*loaded) TRY(DRIVER(cuModuleLoadData)(loaded, fatbin->image));
    return *module = *loaded, 0;
  }
  return 98;
}
int cudaGetFuncBySymbol(void **function, const void *key) {
  Symbol *symbol;
  void *module;
  TRY(find(key, &symbol, &module));
  TRY(DRIVER(cuModuleGetFunction)(function, module, symbol->name));
  return 0;
}
int cudaGetSymbolAddress(void **address, const void *key) {
  Symbol *symbol;
  void *module;
  size_t size;
  TRY(find(key, &symbol, &module));
  TRY(DRIVER(cuModuleGetGlobal_v2)(address, &size, module, symbol->name));
  return 0;
}
char __cudaInitModule(Fatbin *fatbin) {
  for (Symbol *symbol = symbols; symbol < symbols + symbol_count; symbol++)
    if (symbol->fatbin == fatbin && symbol->is_managed) cudaGetSymbolAddress((void **)symbol->key, symbol->key);
  return 1;
}
int cudaLaunchKernel(const void *key, Dim grid, Dim block, void **arguments, size_t shared, void *stream) {
  void *function;
  TRY(cudaGetFuncBySymbol(&function, key));
  return DRIVER(cuLaunchKernel)(function, grid.x, grid.y, grid.z, block.x, block.y, block.z, (unsigned)shared, stream,
                                arguments, NULL);
}
int cudaMemcpyToSymbol(const void *key, const void *from, size_t size, size_t offset, int kind) {
  char *address;
  TRY(cudaGetSymbolAddress((void **)&address, key));
  return DRIVER(cuMemcpyHtoD_v2)(address + offset, from, size);
}
int cudaMalloc(void **address, size_t size) {
  current_device();
  return *address = NULL, size ? DRIVER(cuMemAlloc_v2)(address, size) : 0;
}
int cudaFree(void *address) { return address ? DRIVER(cuMemFree_v2)(address) : 0; }
int cudaMemcpy(void *to, const void *from, size_t size, int kind) { return memmove(to, from, size), 0; }
int cudaGetLastError(void) {
  int status = last_error;
  return last_error = 0, status;
}
const char *cudaGetErrorString(int status) { return "the stand-in refused"; }

/* nvcc's launch stubs refer to these, and no test calls one. */
void __cudaPopCallConfiguration(void) { abort(); }
void __cudaGetKernel(void) { abort(); }
void __cudaLaunchKernel(void) { abort(); }
