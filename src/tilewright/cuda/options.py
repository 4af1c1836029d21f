"""Reads compiler options as people write them for nvcc, and spells them for NVRTC."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence

from tilewright.cuda.binary import CompileError

Option = tuple[str, str | None]

# The long name of each option that takes a value, by its short name.
_VALUED = {
    "-D": "--define-macro",
    "-U": "--undefine-macro",
    "-I": "--include-path",
    "-L": "--library-path",
    "-l": "--library",
    "-O": "--optimize",
    "-o": "--output-file",
    "-t": "--threads",
    "-x": "--x",
    "-include": "--pre-include",
    "-isystem": "--system-include",
    "-std": "--std",
    "-arch": "--gpu-architecture",
    "-code": "--gpu-code",
    "-gencode": "--generate-code",
    "-ccbin": "--compiler-bindir",
    "-cudart": "--cudart",
    "-Xptxas": "--ptxas-options",
    "-Xcompiler": "--compiler-options",
    "-Xlinker": "--linker-options",
    "-Xcudafe": "--cudafe-options",
    "-Xfatbin": "--fatbin-options",
    "-Werror": "--Werror",
    "-maxrregcount": "--maxrregcount",
    "-ftz": "--ftz",
    "-fmad": "--fmad",
    "-prec-div": "--prec-div",
    "-prec-sqrt": "--prec-sqrt",
    "-diag-suppress": "--diag-suppress",
    "-diag-warn": "--diag-warn",
    "-diag-error": "--diag-error",
}
# The caller of `compile` decides the target and the output; the rest concerns host code or linking.
_IRRELEVANT = re.compile(
    r"--(gpu-architecture|gpu-code|generate-code|output-file|x|library|library-path|linker-options|cudart|threads"
    r"|fatbin-options)|--?(c|compile|cubin|ptx|fatbin|shared|g|debug|m64|fPIC|pthread|Wall|Wextra|v|verbose|keep"
    r"|res-usage|resource-usage)"
)
_NVCC_ONLY = re.compile(
    r"--(optimize|compiler-bindir|compiler-options|cudafe-options|Werror)|-W.*|--Wno-.*"
    r"|--?(expt-relaxed-constexpr|(expt-)?extended-lambda|forward-unknown-.*|allow-unsupported-compiler)"
)


def _words(options: Sequence[str]) -> Iterator[str]:
    for text in [options] if isinstance(options, str) else options:
        text = str(text).strip()
        try:
            words = shlex.split(text) if text.startswith("-") else [text] * bool(text)
        except ValueError:  # an apostrophe in a path or a macro
            words = [text]
        # One string may hold several options, but a path or a macro's value may hold spaces and quotes too.
        several = len(words) > 1 and re.match(r"--?[A-Za-z]", words[1])
        if not several and re.match(r"-D\S|--define-macro=" + (r"|-I\S|--[\w-]+=" if len(words) > 1 else ""), text):
            yield text
        else:
            yield from words


def _parse(options: Sequence[str]) -> Iterator[Option]:
    words = _words(options)
    for word in words:
        name, equals, value = word.partition("=")
        name = _VALUED.get(name, name)
        if name in _VALUED.values():
            given = value if equals else next(words, None)
            if given is None:
                raise CompileError(f"the compiler option {word} needs a value")
            yield name, given
        elif re.match(r"-[DUILO].|-l(?!ineinfo$|to$).", word):
            yield _VALUED[word[:2]], word[2:]
        elif word.startswith("-"):
            yield ("--use_fast_math" if re.fullmatch(r"--?use.fast.math", word) else name), (value if equals else None)
        else:
            raise CompileError(f"the compiler option {word!r} does not start with '-'")


def device_options(options: Sequence[str]) -> list[Option]:
    """Without repeats, which NVRTC rejects, and with the defaults that every build needs."""
    kept: dict[object, Option] = {}
    for name, value in [("--std", "c++17"), ("--ptxas-options", "-v"), *_parse(options)]:
        if name == "--ptxas-options":
            for part in re.split(r"[,\s]+(?=-)", (value or "").strip("'\" ")):
                part = re.sub(r"[,\s]+", "=", "-v" if part == "--verbose" else part)
                kept[name, part.partition("=")[0]] = (name, part)
        elif not _IRRELEVANT.fullmatch(name):
            repeatable = re.search("macro|include|diag|options|Werror", name)
            key = (name, value) if repeatable else name
            if name.endswith("macro"):  # the order of -D and -U decides, so a repeat moves to the end
                kept.pop(key, None)
            kept[key] = (name, value)
    return list(kept.values())


def for_nvrtc(options: Sequence[str]) -> list[str]:
    return [
        name if value is None else f"{name.replace('--system-include', '--include-path')}={value}"
        for name, value in device_options(options)
        if not _NVCC_ONLY.fullmatch(name)
    ]
