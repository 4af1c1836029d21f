"""Reads the sections and symbols of a little-endian 64-bit ELF file: a cubin, or a host object."""

from __future__ import annotations

import re
import struct
from typing import Literal, NamedTuple, TypedDict

MAGIC = b"\x7fELF\x02\x01"
_SECTION, _SYMBOL = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ")
_NO_BITS, _EXTENDED_INDEX = 8, 0xFFFF
_OBJECT_TYPES = (1, 13)  # the second is a relocatable cubin's
_MANAGED, _REGISTER_COUNT = 0x04, 0x2F


class Section(NamedTuple):
    name: str
    data: bytes


class Symbol(NamedTuple):
    name: str
    info: int
    other: int
    section: str | None
    """None if it is not defined here."""
    size: int


class Variable(TypedDict):
    name: str
    kind: Literal["global", "constant", "managed"]
    size_bytes: int


def _text(table: bytes, offset: int) -> str:
    return table[offset : table.index(b"\0", offset)].decode(errors="replace")


def sections(image: bytes) -> list[Section]:
    """Raises ValueError if the file is cut short."""
    try:
        (start,), (count, names) = struct.unpack_from("<Q", image, 40), struct.unpack_from("<HH", image, 60)
        first = _SECTION.unpack_from(image, start)  # it holds the counts that do not fit the file's header
        headers = [_SECTION.unpack_from(image, start + _SECTION.size * number) for number in range(count or first[5])]
        contents = [b"" if kind == _NO_BITS else image[at : at + size] for _, kind, _, _, at, size, *_ in headers]
        table = contents[first[6] if names == _EXTENDED_INDEX else names]
    except (struct.error, IndexError, OverflowError):
        raise ValueError("its section table is incomplete") from None
    return [Section(_text(table, header[0]), data) for header, data in zip(headers, contents)]


def section(image: bytes, name: str) -> bytes:
    """Empty if there is none."""
    return next((found.data for found in sections(image) if found.name == name), b"")


def symbols(image: bytes) -> list[Symbol]:
    names, table = dict(enumerate(found.name or None for found in sections(image))), section(image, ".strtab")
    return [
        Symbol(_text(table, name), info, other, names.get(index), size)
        for name, info, other, index, _, size in _SYMBOL.iter_unpack(section(image, ".symtab"))
    ]


def variables(cubin: bytes, *, exported_only: bool = False) -> list[Variable]:
    """The device variables that the user's code defines, by name."""
    found = []
    for symbol in symbols(cubin):
        place = re.fullmatch(r"\.nv\.(global(?:\.init)?|constant3)", symbol.section or "")
        is_users = re.fullmatch(r"([A-Za-z]|_ZN(?!\d+_INTERNAL|\d+_GLOBAL))\w*", symbol.name, re.ASCII)
        if place and is_users and symbol.info & 15 in _OBJECT_TYPES and (symbol.info >> 4 or not exported_only):
            variable = Variable(name=symbol.name, kind="global", size_bytes=symbol.size)
            if place[1] == "constant3" or symbol.other & _MANAGED:
                variable["kind"] = "constant" if place[1] == "constant3" else "managed"
            found.append(variable)
    return sorted(found, key=lambda variable: variable["name"])


def registers(cubin: bytes) -> dict[str, int]:
    """How many registers a thread of each function starts with."""
    info, table, counts, at = section(cubin, ".nv.info"), symbols(cubin), {}, 0
    while at < len(info):  # a record is a format, a tag and 16 bits; in format 4 those count the bytes that follow
        form, tag, size = struct.unpack_from("<BBH", info, at)
        if tag == _REGISTER_COUNT:
            index, count = struct.unpack_from("<II", info, at + 4)
            counts[table[index].name] = count
        at += 4 + size * (form == 4)
    return counts
