/* Linked with --wrap=dlopen, so that a wrapper in the tests' own process opens the same stand-in driver as Python. */
#include <stdlib.h>

void *__real_dlopen(const char *name, int flags);
void *__wrap_dlopen(const char *name, int flags) {
    (void)name;
    return __real_dlopen(getenv("TILEWRIGHT_DRIVER"), flags);
}
