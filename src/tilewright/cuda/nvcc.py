"""nvcc as the compiler, and the choice of the host compiler that it preprocesses with."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.cuda import queries
from tilewright.cuda.architecture import Architecture
from tilewright.cuda.binary import Binary, CompileError, Compiler
from tilewright.cuda.database import database
from tilewright.cuda.options import device_options
from tilewright.cuda.records import dotted, parse_version
from tilewright.diagnostics import ToolchainError


@dataclass(frozen=True)
class HostCompiler:
    path: str
    family: str
    major: int

    def __str__(self) -> str:
        return f"{self.family} {self.major} ({self.path})"


def _run(command: Sequence[str], folder: str | None = None, timeout: float | None = 60) -> tuple[int, str]:
    # These would change the code without changing any cache key.
    environment = {name: value for name, value in os.environ.items() if not re.fullmatch(r"NVCC_\w+_FLAGS", name)}
    try:
        done = subprocess.run(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolchainError(f"cannot be run: {error}") from None
    return done.returncode, (done.stdout + done.stderr).decode(errors="replace")


def _identify(name: str) -> HostCompiler | None:
    """Asks the preprocessor, because a file called g++ may be clang, a wrapper, or a gcc with no C++."""
    name = os.path.expanduser(name.strip())
    if not (path := shutil.which("g++", path=name) if os.path.isdir(name) else shutil.which(name)):
        return None
    try:
        status, macros = _run([path, "-x", "c++", "-E", "-dM", os.devnull])
    except ToolchainError:
        return None
    for family, macro in (("clang", "__clang_major__"), ("gcc", "__GNUC__")):
        if not status and (found := re.search(rf"#define {macro} (\d+)", macros)):
            return HostCompiler(os.path.abspath(path), family, int(found[1]))
    return None


def _host_compilers() -> Iterator[HostCompiler]:
    """The ones that the user named, the system's default, then every numbered one on PATH, newest first."""
    numbered = {
        file.name: int(found[1])
        for folder in os.get_exec_path()
        if os.access(folder, os.R_OK)
        for file in Path(folder).glob("*++-*")
        if (found := re.fullmatch(r"(?:g|clang)\+\+-(\d+)", file.name))
    }
    names = [os.environ.get(variable, "") for variable in ("NVCC_CCBIN", "CUDAHOSTCXX", "CXX")]
    names += ["g++", "clang++", "c++", *sorted(numbered, key=lambda name: (name[0] != "g", -numbered[name]))]
    return filter(None, map(_identify, filter(None, dict.fromkeys(names))))


class Nvcc(Compiler):
    """One nvcc, with a host compiler that its release accepts."""

    kind = "nvcc"

    def __init__(self, path: str, allow_unsupported_host: bool = False) -> None:
        self.path, self._allow_unsupported_host = path, allow_unsupported_host
        if not (found := re.search(r"release (\d+\.\d+), V([\d.]+)", _run([path, "--version"])[1])):
            raise ToolchainError("does not report a CUDA release, so it is not nvcc")
        self.version = parse_version(found[1])
        numbers = re.findall(r"\bsm_(\d+)", _run([path, "--list-gpu-code"])[1])
        self.capabilities = frozenset(divmod(int(number), 10) for number in numbers)
        self.host = self._first_fitting(_host_compilers())
        self.identity = f"nvcc-{found[2]}-{self.host.family}-{self.host.major}"

    def _first_fitting(self, candidates: Iterator[HostCompiler]) -> HostCompiler:
        release = database().releases.get(self.version)
        unchecked = self._allow_unsupported_host or not release  # a release that we do not know checks for itself
        refused: dict[str, HostCompiler] = {}
        for host in candidates:
            if unchecked or queries.supports_host_compiler(self.version, host.family, host.major):
                return host
            refused.setdefault(os.path.realpath(host.path), host)
        wanted = "gcc {} to {} or clang {} to {}".format(*release.gcc, *release.clang) if release else "gcc or clang"
        package = f"g++-{release.gcc[1]}" if release else "g++"
        fix = f"install {package}, name one in NVCC_CCBIN, or use NVRTC, which needs none"
        if refused:
            fix += '; the pass config "cuda.nvcc_allow_unsupported_compiler" lifts this check'
        found = ", ".join(map(str, refused.values())) or "no C++ compiler"
        raise ToolchainError(f"nvcc {dotted(self.version)} needs {wanted} as its host compiler; found {found}", fix=fix)

    def _compile(self, source: str, arch: Architecture, options: Sequence[str], name: str) -> Binary:
        with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
            host, words, macros = self.host, [], []
            # nvcc hands its arguments to a shell and splits them at commas, so users' text stays out of them.
            for index, (option, value) in enumerate(device_options(options)):
                if value is None:
                    words.append(option)
                elif option == "--define-macro":
                    macro, equals, body = value.partition("=")
                    macros += [f"#undef {macro.partition('(')[0]}", f"#define {macro} {body if equals else 1}"]
                elif option == "--undefine-macro":
                    macros.append(f"#undef {value}")
                elif option == "--pre-include":
                    macros.append(f'#include "{os.path.abspath(value) if os.path.exists(value) else value}"')
                elif option in ("--include-path", "--system-include"):
                    Path(folder, f"include{index}").symlink_to(os.path.abspath(value))
                    words += [option, f"include{index}"]
                elif option == "--compiler-bindir":
                    host = self._first_fitting(filter(None, [_identify(value)]))
                else:
                    words += ["-Xcudafe" if option == "--cudafe-options" else option, value]
            text = "\n".join([*macros, f"#line 1 {json.dumps(name, ensure_ascii=False)}", source])
            Path(folder, "kernel.cu").write_bytes(os.fsencode(text))
            words += ["--allow-unsupported-compiler"] * self._allow_unsupported_host
            target = f"-gencode=arch={arch.name.replace('sm_', 'compute_')},code={arch}"
            command = [
                self.path,
                "-cubin",
                target,
                "-ccbin",
                host.path,
                "--keep",
                *words,
                "-o",
                "out.cubin",
                "kernel.cu",
            ]
            status, log = _run(command, folder, timeout=None)
            if status or not Path(folder, "out.cubin").exists():
                raise CompileError(f"{self} could not compile {name} for {arch} with {' '.join(words)}", log)
            ptx = "".join(file.read_text(errors="replace") for file in Path(folder).glob("*.ptx"))
            return Binary(Path(folder, "out.cubin").read_bytes(), log, ptx)
