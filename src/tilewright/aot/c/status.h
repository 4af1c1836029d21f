#ifndef TILEWRIGHT_STATUS_CODES
#define TILEWRIGHT_STATUS_CODES
/* What every function returns. The codes are the same in all bundles. */
enum {
    TILEWRIGHT_SUCCESS = 0,
    TILEWRIGHT_ERROR_ARGUMENT = 1,  /* a size, scalar or pointer was refused; nothing was launched */
    TILEWRIGHT_ERROR_NO_DRIVER = 2, /* no driver, one that is too old, or no GPU */
    TILEWRIGHT_ERROR_GPU = 3,       /* the bundle has no code that this GPU can run */
    TILEWRIGHT_ERROR_CUDA = 4,      /* the driver or the runtime reported a failure */
    TILEWRIGHT_ERROR_MEMORY = 5     /* host or device memory ran out */
};
#endif
