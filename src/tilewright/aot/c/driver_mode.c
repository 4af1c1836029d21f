/* ---- Finding kernels and variables: the driver loads a fatbin when a context first needs it */

static int tw_load_module(tw_context *context, int module) {
    void *loaded = context->modules[module];
    const int result = loaded ? 0 : tw_driver.cuModuleLoadData(&loaded, tw_modules[module]);
    if (!result) context->modules[module] = loaded;
    return result;
}

static int tw_find_function(tw_context *context, const tw_symbol *symbol, void **function) {
    const int result = tw_load_module(context, symbol->module);
    return result ? result : tw_driver.cuModuleGetFunction(function, context->modules[symbol->module], symbol->name);
}

static int tw_find_variable(tw_context *context, const tw_variable *variable, void **address) {
    const tw_symbol *symbol = &variable->symbol;
    size_t size_bytes;
    const int result = tw_load_module(context, symbol->module);
    return result ? result : tw_driver.cuModuleGetGlobal(address, &size_bytes, context->modules[symbol->module], symbol->name);
}
