/* ---- Registration with the CUDA runtime, as a CUDA compiler's host code does it */

#include <stdlib.h>

typedef struct { int32_t magic, version; const void *fatbin, *unused; } tw_descriptor;
#define TW_DESCRIPTOR __attribute__((aligned(8), section(".nvFatBinSegment")))

void **__cudaRegisterFatBinary(void *descriptor);
void __cudaRegisterFatBinaryEnd(void **handle);
void __cudaUnregisterFatBinary(void **handle);
void __cudaRegisterFunction(void **handle, const void *key, const char *function, const char *name, int thread_limit,
                            void *thread, void *block, void *block_size, void *grid_size, int *warp_size);
void __cudaRegisterVar(void **handle, void *key, const char *address, const char *name, int is_extern, size_t size,
                       int is_constant, int is_global);
void __cudaRegisterManagedVar(void **handle, void **pointer, const char *address, const char *name, int is_extern,
                              size_t size, int is_constant, int is_global);

static void tw_register_entries(void **handle, const tw_entry *entry, const tw_entry *end) {
    for (; entry < end; entry++) {
        const int is_extern = !!(entry->flags & TW_ENTRY_EXTERN), is_constant = !!(entry->flags & TW_ENTRY_CONSTANT);
        if (entry->kind != TW_KIND_CUDA) continue;
        if (!entry->size)
            __cudaRegisterFunction(handle, entry->address, entry->name, entry->name, -1, NULL, NULL, NULL, NULL, NULL);
        else if ((entry->flags & TW_ENTRY_TYPE) == TW_ENTRY_MANAGED)
            __cudaRegisterManagedVar(handle, entry->auxiliary, entry->name, entry->name, is_extern, entry->size, is_constant, 0);
        else if (!(entry->flags & TW_ENTRY_TYPE))
            __cudaRegisterVar(handle, entry->address, entry->name, entry->name, is_extern, entry->size, is_constant, 0);
    }
}
