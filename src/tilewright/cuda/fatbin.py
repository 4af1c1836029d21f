"""Writes NVIDIA's container for the images of several architectures, uncompressed, as its own tools lay it out."""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.cuda import elf
from tilewright.cuda.architecture import Architecture

_FILE, _ENTRY = struct.Struct("<IHHQ"), struct.Struct("<HHIQIIHHIIIQQQ")
_MAGIC, _PTX, _CUBIN = 0xBA55ED50, 1, 2
_FLAGS = {"": 0x11, "a": 0x100011, "f": 0x200011}
_HAS_COMPATIBILITY_NOTES = 0x1000000


class Image(NamedTuple):
    arch: Architecture
    data: bytes
    is_ptx: bool = False


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 8)


def _entry(image: Image) -> tuple[bytes, bytes]:
    """The header and the payload."""
    payload, flags, extra = _padded(image.data + b"\0" * image.is_ptx), _FLAGS[image.arch.suffix], None
    if image.is_ptx:
        stated = re.search(rb"^\.version (\d+)\.(\d+)", image.data, re.MULTILINE)
        assert stated, "PTX starts with its version"
        major, minor, extra = int(stated[1]), int(stated[2]), b""
    else:
        major, minor = 1, image.data[8]
        if image.arch.capability >= (10, 0) and (notes := elf.section(image.data, ".nv.compat")):
            flags, extra = flags | _HAS_COMPATIBILITY_NOTES, notes
    # The extra block follows its own offset and size, and the image's empty name.
    tail = b"" if extra is None else _padded(struct.pack("<II", _ENTRY.size + 8, len(extra)) + b"\0" + extra)
    number = image.arch.capability[0] * 10 + image.arch.capability[1]
    sizes = (_ENTRY.size + len(tail), len(payload), 0, _ENTRY.size if tail else 0)
    header = _ENTRY.pack(_PTX if image.is_ptx else _CUBIN, 0x0101, *sizes, minor, major, number, 0, 0, flags, 0, 0)
    return header + tail, payload


def pack(images: Sequence[Image]) -> bytes:
    body = b"".join(part for image in images for part in _entry(image))
    return _FILE.pack(_MAGIC, 1, _FILE.size, len(body)) + body


def payloads(fatbin: bytes) -> list[bytes]:
    """The images that `pack` was given, in order and padded with zeros."""
    found, at = [], _FILE.size
    while at < len(fatbin):
        header_bytes, payload_bytes = _ENTRY.unpack_from(fatbin, at)[2:4]
        at += header_bytes + payload_bytes
        found.append(fatbin[at - payload_bytes : at])
    return found
