/* ---- Offloading entries, in LLVM's form. A size of 0 means a kernel. */

#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint64_t reserved;
    uint16_t version, kind;
    uint32_t flags;
    void *address;
    const char *name;
    uint64_t size, data;
    void *auxiliary;
} tw_entry;

enum { TW_KIND_CUDA = 2, TW_ENTRY_MANAGED = 1, TW_ENTRY_TYPE = 7, TW_ENTRY_EXTERN = 8, TW_ENTRY_CONSTANT = 16 };

/* Nothing refers to entries, so they must be kept by force; and the compiler must not pad between arrays of them. */
#ifdef __has_attribute
#if __has_attribute(retain)
#define TW_ENTRIES(name) __attribute__((used, retain, aligned(8), section(name)))
#endif
#endif
#ifndef TW_ENTRIES
#define TW_ENTRIES(name) __attribute__((used, aligned(8), section(name)))
#endif
#define TW_HIDDEN __attribute__((visibility("hidden")))
