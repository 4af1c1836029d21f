"""The C that embeds fatbins and offloading entries, and registers them. docs/embedding.md describes the scheme."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tilewright.aot import c_header, c_text
from tilewright.aot.contents import Contents, sites

_DESCRIPTOR_MAGIC = 0x466243B1


def section(module: str) -> str:
    """Each module has its own, because a wrapper registers every entry that it finds."""
    return f"tilewright_entries_{module}"


def handle(module: str) -> str:
    return f"tilewright_registered_{module}"


def image(module: str, fatbin: bytes, elide: bool) -> str:
    declaration = f'__attribute__((aligned(8), section(".nv_fatbin"))) static const uint64_t tw_fatbin_{module}[]'
    return c_text.table(declaration, c_text.words(fatbin, elide=elide))


def entries(contents: Contents) -> Iterator[str]:
    """The host's stand-ins for kernels and variables, and the entries that pair each with a device name."""
    keys, rows = [], {module: list[str]() for module in contents["modules"]}
    for site in sites(contents):
        keys.append(f"char {(name := site.launch['function'])}[1];")
        rows[contents["kernels"][site.kernel]["module"]].append(f'{{0, 1, TW_KIND_CUDA, 0, {name}, "{name}", 0, 0, 0}}')
    for module, _, symbol, variable in c_header.variables(contents):
        name, size = variable["name"], variable["size_bytes"]
        if variable["kind"] == "managed":
            keys.append(f"void *{symbol};")
            rows[module].append(f'{{0, 1, TW_KIND_CUDA, TW_ENTRY_MANAGED, &{symbol}, "{name}", {size}, 0, &{symbol}}}')
        else:
            keys.append(f"unsigned char {symbol}[{size}];")
            flags = "TW_ENTRY_CONSTANT" if variable["kind"] == "constant" else "0"
            rows[module].append(f'{{0, 1, TW_KIND_CUDA, {flags}, {symbol}, "{name}", {size}, 0, 0}}')
    yield "\n".join(keys)
    for module, listed in rows.items():
        yield f"extern TW_HIDDEN void **{handle(module)};"
        if listed:
            yield c_text.table(f'TW_ENTRIES("{section(module)}") static tw_entry tw_entries_{module}[]', listed)


def registration(groups: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """For each embedded fatbin, `groups` lists the modules whose code is in it."""
    if not groups:
        return
    yield c_text.fixed("registration.c")
    register, unregister = [], []
    for fatbin, modules in groups.items():
        fields = f"{_DESCRIPTOR_MAGIC:#x}, 1, tw_fatbin_{fatbin}, NULL"
        yield f"TW_DESCRIPTOR static tw_descriptor tw_descriptor_{fatbin} = {{{fields}}};"
        register.append(f"handle = __cudaRegisterFatBinary(&tw_descriptor_{fatbin});")
        for module in modules:
            name = section(module)
            yield (
                f"TW_HIDDEN void **{handle(module)};\n"
                f'TW_ENTRIES("{name}") static tw_entry tw_inert_{module}; /* so that the section exists */\n'
                f"extern TW_HIDDEN tw_entry __start_{name}[], __stop_{name}[];"
            )
            register += [f"tw_register_entries(handle, __start_{name}, __stop_{name});", f"{handle(module)} = handle;"]
        register.append("__cudaRegisterFatBinaryEnd(handle);")
        unregister.append(f"__cudaUnregisterFatBinary({handle(modules[0])});")
        unregister += [f"{handle(module)} = NULL;" for module in modules]
    # atexit, not a destructor: those run after the runtime has torn itself down.
    register = ["void **handle;", *register, "atexit(tw_unregister);"]
    yield "\n    ".join(("static void tw_unregister(void) {", *unregister)) + "\n}"
    yield "\n    ".join(("__attribute__((constructor(101))) static void tw_register(void) {", *register)) + "\n}"
