/* ---- Finding kernels and variables: they are registered, and the CUDA runtime loads them */

int cudaGetFuncBySymbol(void **function, const void *key);
int cudaGetSymbolAddress(void **address, const void *key);
int cudaGetLastError(void);
char __cudaInitModule(void **handle);

static void **tw_handle(const tw_symbol *symbol) { return *(void **const *)tw_modules[symbol->module]; }

/* The failure is reported through a status, so it must not also surface in the program's next cudaGetLastError. */
static int tw_taken(int result) {
    if (result) cudaGetLastError();
    return result;
}

static int tw_find_function(tw_context *context, const tw_symbol *symbol, void **function) {
    (void)context;
    return tw_handle(symbol) ? tw_taken(cudaGetFuncBySymbol(function, symbol->key)) : TW_NOT_FOUND;
}

static int tw_find_variable(tw_context *context, const tw_variable *variable, void **address) {
    (void)context;
    if (!tw_handle(&variable->symbol)) return TW_NOT_FOUND;
    if (!variable->is_managed) return tw_taken(cudaGetSymbolAddress(address, variable->symbol.key));
    __cudaInitModule(tw_handle(&variable->symbol)); /* which fills in the pointer that is the key */
    *address = *(void **)variable->symbol.key;
    return *address ? 0 : TW_NOT_FOUND;
}
