"""Builds C programs against bundles, with every warning an error."""

import functools
import subprocess
from pathlib import Path

import pytest

import tilewright
from tests.aot import programs
from tests.support.command import command
from tilewright.cuda import discovery

STRICT = ["-Wall", "-Wextra", "-Werror"]
EXAMPLE = Path(__file__).parents[2] / "examples/deploy"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def gcc(*arguments, **options):
    return run("gcc", *STRICT, *arguments, **options)


@functools.cache
def toolkit():
    """The folder of a CUDA toolkit that has the runtime's header."""
    for place in discovery.nvcc_places():
        for root in (Path(file).resolve().parents[1] for file in place.files):
            if (root / "include/cuda_runtime_api.h").exists() and list(root.glob("lib*/libcudart.so")):
                return root
    pytest.skip("needs a CUDA toolkit")


def real_runtime(static=False):
    folder = next(toolkit().glob("lib*/libcudart.so")).parent
    libraries = ["-lcudart_static", "-lrt"] if static else ["-lcudart", f"-Wl,-rpath,{folder}"]
    return [f"-I{toolkit()}/include", f"-L{folder}", *libraries, "-ldl", "-lpthread", "-lm"]


def linked_program(folder, form, *, lto, arch="sm_90a"):
    """sources/linked.c, against a bundle in the mode `form`, or against "objects" that were compiled one by one."""
    archs = sorted({"sm_80", arch})
    if form == "objects":
        sources = {"first": f"{programs.__file__}:amplified", "second": f"{programs.__file__}:boosted"}
        for name, source in (sources | {"effects": programs.EFFECTS}).items():
            options = ["--name", name, "--arch", ";".join(archs), *["--lto"] * lto]
            assert command("build", "-c", source, "-o", folder / f"{name}.o", *options) == 0
        inputs = [folder / f"{name}.o" for name in (*sources, "effects")]
        assert command("link", *inputs, "-o", folder / "device.o") == 0
        first, second, effects = *sources, "effects"
        inputs.append(folder / "device.o")
    else:
        first = second = effects = "kernels"
        kernels = [programs.amplified, programs.boosted]
        tilewright.export(kernels, folder, archs, mode=form, link=programs.EFFECTS, lto=lto)
        inputs = [f"-I{folder}/include", folder / "lib/libkernels.a"]
    lines = [f'#include "{name}.h"' for name in (first, second, effects)]
    lines += [f"#define AMPLIFIED {first}_amplified", f"#define BOOSTED {second}_boosted"]
    lines.append(f"#define VARIABLE {effects}_variable")
    if form != "driver":
        lines += [f"#define KEY(name) {effects}_##name", f"#define KERNEL {second}_boosted_{arch}_v0"]
    (folder / "names.h").write_text("\n".join(lines) + "\n")
    gcc(programs.SOURCES / "linked.c", f"-I{folder}", *inputs, *real_runtime(), "-o", folder / "program")
    return folder / "program"
