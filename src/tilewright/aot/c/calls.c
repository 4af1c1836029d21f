/* ---- Calls. A plan runs twice, first only to check, so that a call which is refused launches nothing. */

typedef struct {
    const char *name;
    void *stream;
    tw_context *context;
    int arch, is_issuing, divided_by_zero, due_site;
    uint32_t grid[3], shared_bytes;
    uint64_t scratch[TW_SCRATCH + 1], counters;
    tw_tensor *tensors; /* those that could overlap a written one */
    int tensor_count;
} tw_call;

typedef int (*tw_plan)(tw_call *call, const void *arguments);

static pthread_once_t tw_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t tw_lock = PTHREAD_MUTEX_INITIALIZER;
static tw_context *tw_contexts;

/* Relaxed mode lets one-off loads and allocations through while a stream is being captured. */
static int tw_exchange_capture_mode(int mode) {
    tw_driver.cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
}
#define TW_RELAXED(status, action) do { \
    const int tw_mode = tw_exchange_capture_mode(2); status = (action); tw_exchange_capture_mode(tw_mode); } while (0)

static int tw_find_context(uint64_t id, tw_context **found) {
    for (*found = tw_contexts; *found; *found = (*found)->next)
        if ((*found)->id == id) return TILEWRIGHT_SUCCESS;
    int device, major, minor, sm_count, shared_limit_bytes;
    TW_CUDA(cuCtxGetDevice, &device);
    TW_CUDA(cuDeviceGetAttribute, &major, 75, device);
    TW_CUDA(cuDeviceGetAttribute, &minor, 76, device);
    TW_CUDA(cuDeviceGetAttribute, &sm_count, 16, device);
    TW_CUDA(cuDeviceGetAttribute, &shared_limit_bytes, 97, device);
    tw_context *context = calloc(1, sizeof *context);
    if (!context) return tw_fail(TILEWRIGHT_ERROR_MEMORY, "out of host memory");
    context->id = id;
    context->capability = 10 * major + minor;
    context->sm_count = sm_count;
    context->shared_limit_bytes = shared_limit_bytes;
    context->next = tw_contexts;
    *found = tw_contexts = context;
    return TILEWRIGHT_SUCCESS;
}

/* The thread's context. One that has none gets the primary context of device 0, as from the CUDA runtime. */
static int tw_enter(tw_context **context) {
    pthread_once(&tw_once, tw_open_driver);
    if (*tw_driver.problem) return tw_fail(TILEWRIGHT_ERROR_NO_DRIVER, "%s", tw_driver.problem);
    void *current;
    TW_CUDA(cuCtxGetCurrent, &current);
    if (!current) {
        int device;
        TW_CUDA(cuDeviceGet, &device, 0);
        TW_CUDA(cuDevicePrimaryCtxRetain, &current, device);
        TW_CUDA(cuCtxSetCurrent, current);
    }
    uint64_t id = (uintptr_t)current; /* a new context may get an old one's address, but never its id */
    if (tw_driver.cuCtxGetId) TW_CUDA(cuCtxGetId, current, &id);
    pthread_mutex_lock(&tw_lock);
    const int status = tw_find_context(id, context);
    pthread_mutex_unlock(&tw_lock);
    return status;
}

static int tw_not_covered(const tw_context *context, const char *name) {
    return tw_fail(TILEWRIGHT_ERROR_GPU, "%s: this GPU is sm_%d, and the bundle was built for " TW_TARGETS, name,
                   context->capability);
}

/* Each architecture's kernels have names of their own, so the plan always fits the image that the driver picked. */
static int tw_choose(tw_context *context, int kernel) {
    for (const tw_choice *choice = tw_choices; choice->highest; choice++) {
        if (context->capability < choice->lowest || context->capability > choice->highest) continue;
        const tw_site *site = tw_sites;
        while (site->symbol.name && !(site->kernel == kernel && site->arch == choice->arch)) site++;
        void *function;
        const int result = site->symbol.name ? tw_find_function(context, &site->symbol, &function) : 0;
        if (result == TW_NOT_FOUND || result == TW_UNKNOWN_FUNCTION || result == TW_NO_BINARY) continue;
        TW_TRY(tw_checked(result, "loading the fatbin"));
        context->chosen[kernel] = choice;
        return TILEWRIGHT_SUCCESS;
    }
    return tw_not_covered(context, tw_kernels[kernel]);
}

TW_HELPER int tw_begin(tw_call *call, int kernel) {
    int status = TILEWRIGHT_SUCCESS;
    TW_TRY(tw_enter(&call->context));
    pthread_mutex_lock(&tw_lock);
    if (!call->context->chosen[kernel]) TW_RELAXED(status, tw_choose(call->context, kernel));
    if (!status) call->arch = call->context->chosen[kernel]->arch;
    pthread_mutex_unlock(&tw_lock);
    return status;
}

static int tw_load_site(tw_context *context, int number) {
    const tw_site *site = &tw_sites[number];
    void *function;
    int per_sm = 0;
    if (site->shared_bytes > (uint32_t)context->shared_limit_bytes)
        return tw_fail(TILEWRIGHT_ERROR_GPU, "%s needs %u bytes of shared memory, and this GPU has %d: build for sm_%d too",
                       tw_kernels[site->kernel], site->shared_bytes, context->shared_limit_bytes, context->capability);
    TW_TRY(tw_checked(tw_find_function(context, &site->symbol, &function), "loading a kernel"));
    if (site->shared_bytes) TW_CUDA(cuFuncSetAttribute, function, 8, (int)site->shared_bytes);
    if (site->is_cooperative)
        TW_CUDA(cuOccupancyMaxActiveBlocksPerMultiprocessor, &per_sm, function, (int)site->threads, site->shared_bytes);
    context->resident_blocks[number] = per_sm * context->sm_count;
    context->functions[number] = function;
    return TILEWRIGHT_SUCCESS;
}

static int tw_prepare_site(tw_context *context, int number) {
    int status = TILEWRIGHT_SUCCESS;
    pthread_mutex_lock(&tw_lock);
    if (!context->functions[number]) TW_RELAXED(status, tw_load_site(context, number));
    pthread_mutex_unlock(&tw_lock);
    return status;
}

static int tw_load_all(void) {
    tw_call call = {0};
    TW_TRY(tw_enter(&call.context));
    for (int number = 0; tw_sites[number].symbol.name; number++) {
        TW_TRY(tw_begin(&call, tw_sites[number].kernel));
        if (tw_sites[number].arch == call.arch) TW_TRY(tw_prepare_site(call.context, number));
    }
    return TILEWRIGHT_SUCCESS;
}

static int tw_get_variable(const char *name, void **address, size_t *size_bytes) {
    const tw_variable *variable = tw_variables;
    while (variable->public_name && (!name || strcmp(variable->public_name, name))) variable++;
    if (!variable->public_name)
        return tw_fail(TILEWRIGHT_ERROR_ARGUMENT, "the bundle has no device variable '%s'", name ? name : "");
    tw_context *context;
    void *found = NULL;
    int result;
    TW_TRY(tw_enter(&context));
    pthread_mutex_lock(&tw_lock);
    TW_RELAXED(result, tw_find_variable(context, variable, &found));
    pthread_mutex_unlock(&tw_lock);
    if (result == TW_NO_BINARY) return tw_not_covered(context, name);
    TW_TRY(tw_checked(result, "finding a device variable"));
    if (address) *address = found;
    if (size_bytes) *size_bytes = variable->size_bytes;
    return TILEWRIGHT_SUCCESS;
}

/* ---- Checks */

TW_HELPER int tw_refuse(const tw_call *call, const char *reason) {
    return tw_fail(TILEWRIGHT_ERROR_ARGUMENT, "%s: %s", call->name,
                   call->divided_by_zero ? "with these arguments the host code divides by zero" : reason);
}

/* ---- The steps of a plan */

TW_HELPER int tw_scratch(tw_call *call, int number, tw_int size_bytes) {
    if (size_bytes > INT64_MAX) return tw_refuse(call, "these sizes need more scratch memory than can be addressed");
    uint64_t address = 0;
    if (call->is_issuing && size_bytes > 0) TW_CUDA(cuMemAllocAsync, &address, (size_t)size_bytes, call->stream);
    call->scratch[number] = address;
    return TILEWRIGHT_SUCCESS;
}

/* Zeroed on a stream of its own, which no capture records. Never freed, since a graph may use it at any time. */
TW_HELPER int tw_take_zeros(tw_context *context, size_t size_bytes, uint64_t *address) {
    if (context->zeros_end - context->zeros < size_bytes) {
        const size_t chunk_bytes = size_bytes > 1 << 16 ? size_bytes : 1 << 16;
        uint64_t chunk;
        void *stream;
        TW_CUDA(cuMemAlloc, &chunk, chunk_bytes);
        TW_CUDA(cuStreamCreate, &stream, 1);
        int result = tw_driver.cuMemsetD8Async(chunk, 0, chunk_bytes, stream);
        if (!result) result = tw_driver.cuStreamSynchronize(stream);
        tw_driver.cuStreamDestroy(stream);
        TW_TRY(tw_checked(result, "zeroing counters"));
        context->zeros = chunk;
        context->zeros_end = chunk + chunk_bytes;
    }
    *address = context->zeros;
    context->zeros += size_bytes;
    return TILEWRIGHT_SUCCESS;
}

/* A handle, or a thread's storage, is given out again while the old stream's kernels still run. An id never is. */
TW_HELPER int tw_stream_id(void *stream, uint64_t *id) {
    static uint64_t threads;
    static __thread uint64_t thread;
    if (stream == (void *)2) { /* cudaStreamPerThread */
        if (!thread) thread = __atomic_add_fetch(&threads, 1, __ATOMIC_RELAXED);
        *id = thread;
    } else if (stream) {
        if (!tw_driver.cuStreamGetId)
            return tw_fail(TILEWRIGHT_ERROR_NO_DRIVER, "the NVIDIA driver is too old: it has no cuStreamGetId");
        TW_CUDA(cuStreamGetId, stream, id);
    }
    return TILEWRIGHT_SUCCESS;
}

/* A call leaves its counters zero, and calls on one stream cannot overlap, so they share. A captured call cannot. */
TW_HELPER int tw_take_counters(tw_call *call, const void *plan, size_t size_bytes) {
    if (!call->is_issuing) return TILEWRIGHT_SUCCESS;
    int is_capturing = 0, status = TILEWRIGHT_SUCCESS;
    if (call->stream) TW_CUDA(cuStreamIsCapturing, call->stream, &is_capturing);
    uint64_t id = 0;
    if (!is_capturing) TW_TRY(tw_stream_id(call->stream, &id));
    pthread_mutex_lock(&tw_lock);
    tw_counters *kept = is_capturing ? NULL : call->context->counters;
    while (kept && !(kept->plan == plan && kept->stream == call->stream && kept->stream_id == id)) kept = kept->next;
    if (kept) {
        call->counters = kept->address;
    } else {
        TW_RELAXED(status, tw_take_zeros(call->context, size_bytes, &call->counters));
        if (!status && !is_capturing && (kept = malloc(sizeof *kept))) {
            *kept = (tw_counters){call->context->counters, plan, call->stream, id, call->counters};
            call->context->counters = kept;
        }
    }
    pthread_mutex_unlock(&tw_lock);
    return status;
}

/* Checks a launch, and sets `due_site` to its number if it is to be issued now, else to -1. */
TW_HELPER int tw_plan_launch(tw_call *call, int number, tw_int x, tw_int y, tw_int z) {
    call->due_site = -1;
    if (x <= 0 || y <= 0 || z <= 0) return TILEWRIGHT_SUCCESS;
    if (call->is_issuing) {
        call->due_site = number;
        call->grid[0] = (uint32_t)x;
        call->grid[1] = (uint32_t)y;
        call->grid[2] = (uint32_t)z;
        call->shared_bytes = tw_sites[number].shared_bytes;
        return TILEWRIGHT_SUCCESS;
    }
    if (x > INT32_MAX || y > 65535 || z > 65535)
        return tw_fail(TILEWRIGHT_ERROR_ARGUMENT, "%s: the grid is (%lld, %lld, %lld), but may be at most (%d, 65535, 65535)",
                       call->name, (long long)x, (long long)y, (long long)z, INT32_MAX);
    TW_TRY(tw_prepare_site(call->context, number));
    if (tw_sites[number].is_cooperative && x * y * z > call->context->resident_blocks[number])
        return tw_fail(TILEWRIGHT_ERROR_ARGUMENT, "%s synchronises its grid, so all %lld blocks must be resident at once, "
                       "but this GPU holds at most %d of them", call->name, (long long)(x * y * z),
                       call->context->resident_blocks[number]);
    return TILEWRIGHT_SUCCESS;
}

typedef struct { int type, element_bytes, rank, swizzle; uint32_t box[5]; uint64_t extents[5], strides_bytes[4]; } tw_map_shape;

TW_HELPER int tw_encode(tw_map *map, uint64_t address, const tw_map_shape *shape) {
    static const uint32_t steps[5] = {1, 1, 1, 1, 1};
    if (!tw_driver.cuTensorMapEncodeTiled)
        return tw_fail(TILEWRIGHT_ERROR_NO_DRIVER, "the NVIDIA driver is too old: it has no cuTensorMapEncodeTiled");
    TW_CUDA(cuTensorMapEncodeTiled, map, shape->type, (uint32_t)shape->rank, address, shape->extents, shape->strides_bytes,
            shape->box, steps, 0, shape->swizzle, 2 /* L2 fetches of 128 bytes */, 0);
    /* Drivers up to CUDA 13.1 set a bit that is only safe for tensors of 128 KiB or more. */
    uint64_t span_bytes = shape->extents[0] * (uint64_t)shape->element_bytes;
    for (int axis = 1; axis < shape->rank; axis++) span_bytes += (shape->extents[axis] - 1) * shape->strides_bytes[axis - 1];
    if (tw_driver.version <= 13010 && span_bytes < 128 * 1024) map->words[1] &= ~((uint64_t)1 << 21);
    return TILEWRIGHT_SUCCESS;
}

TW_HELPER int tw_launch(const tw_call *call, void **arguments) {
    const tw_site *site = &tw_sites[call->due_site];
    int is_capturing = 0; /* if so, the launch does without its last attribute, which lets it start early */
    if (site->is_ordinary_in_graphs && call->stream) TW_CUDA(cuStreamIsCapturing, call->stream, &is_capturing);
    const tw_config config = {{call->grid[0], call->grid[1], call->grid[2]}, {site->threads, 1, 1}, call->shared_bytes,
                              call->stream, site->attributes, site->attribute_count - (is_capturing != 0)};
    TW_CUDA(cuLaunchKernelEx, &config, call->context->functions[call->due_site], arguments, NULL);
    return TILEWRIGHT_SUCCESS;
}

/* An earlier failure is the one to report. */
TW_HELPER int tw_give_back(const tw_call *call, uint64_t address, int status) {
    const int result = address ? tw_driver.cuMemFreeAsync(address, call->stream) : 0;
    return status ? status : tw_checked(result, "cuMemFreeAsync");
}

TW_HELPER int tw_run(tw_call *call, tw_plan plan, const void *arguments) {
    TW_TRY(plan(call, arguments));
    if (call->divided_by_zero) return tw_refuse(call, "");
    call->is_issuing = 1;
    int status = TILEWRIGHT_SUCCESS;
    for (int at = 0; !status && at < call->tensor_count; at++)
        if (call->tensors[at].needs_copy) status = tw_copy_aside(&call->tensors[at], call->stream);
    if (!status) status = plan(call, arguments);
    for (int at = 0; at != TW_SCRATCH; at++) status = tw_give_back(call, call->scratch[at], status);
    for (int at = 0; at < call->tensor_count; at++) status = tw_give_back(call, call->tensors[at].copy, status);
    return status;
}
