"""Separate compilation: host objects that carry relocatable device code, and the step that links and registers it."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import NamedTuple

from tilewright.aot import c_embedding, c_header, c_text, compiling, manifest, recipes
from tilewright.aot.c_source import Wrapper
from tilewright.aot.compiling import Relocatable
from tilewright.aot.contents import BundleError, Choice, Contents, architectures, describe
from tilewright.aot.recipes import Recipe
from tilewright.aot.request import Request
from tilewright.cuda import elf
from tilewright.cuda.linking import Unit

SECTION = ".tilewright.relocatable"
_RECORD, _MAGIC = struct.Struct("<8sQQ"), b"TILEWRGT"
_ARCHIVE, _THIN_ARCHIVE, _MEMBER_HEADER_BYTES = b"!<arch>\n", b"!<thin>\n", 60
_REBUILD = "compile it again with `tilewright build -c`"


class Embedded(NamedTuple):
    """What one `build -c` put in its object."""

    name: str
    origin: str
    choices: list[Choice]
    has_kernels: bool
    libraries: dict[str, Relocatable]


def _record(contents: Contents, libraries: Mapping[str, Relocatable]) -> bytes:
    code = b"".join(unit.cubin + unit.lto_ir for library in libraries.values() for unit in library.units)
    described = {
        arch: {"units": [(u.name, len(u.cubin), len(u.lto_ir)) for u in units], "entry_registers": registers}
        for arch, (units, registers) in libraries.items()
    }
    values = {"name": contents["name"], "choices": contents["choices"], "kernels": list(contents["kernels"])}
    index = manifest.sealed(values | {"code": described, "code_checksum": manifest.checksum(code)}).encode()
    return _RECORD.pack(_MAGIC, len(index), len(code)) + index + code


def _records(data: bytes, origin: str) -> Iterator[Embedded]:
    """`ld -r` lays the sections of its inputs end to end, with zeros between."""
    damaged = BundleError(f"the device code in {origin} is damaged", fix=_REBUILD)
    while data := data.lstrip(b"\0"):
        if len(data) < _RECORD.size or not data.startswith(_MAGIC):
            raise damaged
        _, index_bytes, code_bytes = _RECORD.unpack_from(data)
        start = _RECORD.size + index_bytes
        index = manifest.unsealed(data[_RECORD.size : start], f"the device code in {origin}", _REBUILD)
        code, data = data[start : start + code_bytes], data[start + code_bytes :]
        if manifest.checksum(code) != index["code_checksum"]:
            raise damaged
        libraries = {}
        for arch, described in index["code"].items():
            libraries[arch] = Relocatable([], described["entry_registers"])
            for name, cubin_bytes, ir_bytes in described["units"]:
                cubin, lto_ir = code[:cubin_bytes], code[cubin_bytes : cubin_bytes + ir_bytes]
                libraries[arch].units.append(Unit(f"{name} of {origin}", cubin, lto_ir))
                code = code[cubin_bytes + ir_bytes :]
        yield Embedded(index["name"], origin, index["choices"], bool(index["kernels"]), libraries)


def _members(archive: Path, data: bytes) -> Iterator[tuple[str, bytes]]:
    """The members of a GNU archive. A thin one only names its members' files."""
    at, long_names = len(_ARCHIVE), b""
    while at < len(data):
        name, size = data[at : at + 16].rstrip(), int(data[at + 48 : at + 58])
        at += _MEMBER_HEADER_BYTES
        is_index = name in (b"/", b"//", b"/SYM64/")
        is_inside = is_index or data.startswith(_ARCHIVE)
        if is_inside:
            body, at = data[at : at + size], at + size + size % 2
            if len(body) < size:
                raise ValueError("a member is cut short")
        if name == b"//":
            long_names = body
        elif not is_index:
            name = long_names[int(found[1]) :].partition(b"\n")[0] if (found := re.match(rb"/(\d+)", name)) else name
            label = os.fsdecode(name.removesuffix(b"/"))
            yield f"{archive}({label})", body if is_inside else (archive.parent / label).read_bytes()


def read(file: Path) -> list[Embedded]:
    """Objects that other compilers made hold none, and are passed over."""
    try:
        data = file.read_bytes()
        if not data.startswith((elf.MAGIC, _ARCHIVE, _THIN_ARCHIVE)):
            raise BundleError(f"{file} is neither an object file nor an archive", fix="`tilewright build -c` makes one")
        members = [(str(file), data)] if data.startswith(elf.MAGIC) else list(_members(file, data))
        found = [(origin, elf.section(body, SECTION)) for origin, body in members if body.startswith(elf.MAGIC)]
    except OSError as error:
        raise BundleError(f"cannot read {error.filename}: {error.strerror}") from None
    except ValueError as error:
        raise BundleError(f"{file} is damaged: {error}", fix=_REBUILD) from None
    return [embedded for origin, section in found for embedded in _records(section, origin)]


def _refuse_to_overwrite(path: Path, start: bytes, what: str) -> None:
    with recipes.writing():
        if os.path.isdir(path) or (os.path.exists(path) and (data := path.read_bytes()) and not data.startswith(start)):
            raise BundleError(f"{path} is in the way, and is not {what}", fix="give the output another name")


def object_recipe(request: Request, output: Path, executor: Executor | None) -> Recipe:
    """The object, and its header beside it."""
    _refuse_to_overwrite(output, elf.MAGIC, "an object file")
    if (header := output.with_suffix(".h")) == output:
        raise BundleError(f"the object cannot be named {output}, since its header is", fix="end the name in .o")
    _refuse_to_overwrite(header, c_text.MARK.encode(), "a header that Tilewright wrote")
    contents, libraries = compiling.compile_object(request, executor)
    name, wrapper, record = contents["name"], Wrapper(contents), _record(contents, libraries)

    def wrapper_text(elide: bool) -> str:
        # The flag "e" keeps the section through `ld -r`, and out of programs and shared libraries.
        lines = [f'.pushsection {SECTION}, \\"e\\", %progbits', ".balign 8"]
        lines += [*(f".quad {line}" for line in c_text.words(record, elide=elide)), ".popsection"]
        assembly = "\n".join(("__asm__(", *(f'    "{line}\\n"' for line in lines), ");"))
        return wrapper.text(f"{name}.h", (assembly, c_text.fixed("entries.c"), *c_embedding.entries(contents)))

    files, command = {f"{name}.h": c_header.header(contents)}, recipes.compile_command(f"{name}.c", f"{name}.o")
    return Recipe(f"{name}.c", wrapper_text, files, [command], {f"{name}.h": header, f"{name}.o": output})


def _shared_choices(objects: Sequence[Embedded]) -> list[Choice]:
    """Those of the objects with kernels. One that only holds device functions may have more."""
    leaders = [found for found in objects if found.has_kernels] or objects[:1]
    for leader in leaders:
        for other in objects:
            if missing := [choice for choice in leader.choices if choice not in other.choices]:
                raise BundleError(
                    f"{leader.origin} was compiled for {describe(missing)}, but {other.origin} was not",
                    fix="give every `tilewright build -c` the same --arch",
                )
    return leaders[0].choices


def link_recipe(inputs: Sequence[Path], output: Path) -> Recipe:
    """An object with one fatbin of all the inputs' device code, which it registers."""
    if output.resolve() in map(Path.resolve, inputs):
        raise BundleError(f"{output} is both an input and the output", fix="give the output a name of its own")
    _refuse_to_overwrite(output, elf.MAGIC, "an object file")
    objects: dict[str, Embedded] = {}
    for found in (embedded for file in inputs for embedded in read(file)):
        first = objects.setdefault(found.name, found)
        if _code(first) != _code(found):
            message = f"{first.origin} and {found.origin} are both named {found.name}, so their C names would clash"
            raise BundleError(message, fix="give each `tilewright build -c` a --name of its own")
    if not objects:
        raise BundleError(f"there is no device code of `tilewright build -c` in {', '.join(map(str, inputs))}")
    choices, libraries = _shared_choices(list(objects.values())), {}
    for arch in architectures(choices):
        parts = [found.libraries[arch] for found in objects.values()]
        registers = {name: count for part in parts for name, count in part.entry_registers.items()}
        libraries[arch] = Relocatable([unit for part in parts for unit in part.units], registers)
    fatbin = compiling.link(choices, libraries)

    def wrapper_text(elide: bool) -> str:
        parts = (c_text.MARK, c_text.fixed("entries.c"), c_embedding.image("linked", fatbin, elide))
        return c_text.joined((*parts, *c_embedding.registration({"linked": list(objects)})))

    return Recipe("linked.c", wrapper_text, {}, [recipes.compile_command("linked.c", "linked.o")], {"linked.o": output})


def _code(embedded: Embedded) -> list[bytes]:
    return [unit.cubin for library in embedded.libraries.values() for unit in library.units]
