import copy
import os
import re
import runpy
import subprocess
import sys
import types
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.small_kernels import increment, scale_program, shifted
from tilewright.diagnostics import ArgumentError, ProgramError, ToolchainError

OFFSET = 1.0
settings = types.ModuleType("settings")
settings.gain = 1.0


@T.macro
def adjust(value):
    return value + OFFSET


@T.macro
def negate(value):
    return -value


def ramp(n, dtype=np.float32):
    return np.arange(n).astype(dtype)


def test_a_lazy_function_is_cached_on_the_meaning_of_its_arguments():
    traced = []

    @tilewright.jit(out_idx=-1)
    def make(n, factors=(2,)):
        traced.append(n)
        return scale_program(n, factor=factors[0])

    assert make(8) is make(n=8) is make(8, factors=(2,))
    assert make(8, [3]) is make(8, [3])
    assert len(traced) == 2
    assert np.signbit([make(8, [zero])(ramp(8))[1] for zero in (0.0, -0.0)]).tolist() == [False, True]
    np.testing.assert_array_equal(make(8, [3])(ramp(8)), ramp(8) * 3)
    assert copy.deepcopy(make(8)) is make(8) and make(8).out_idx == [1]


@pytest.mark.parametrize("style", ["lazy", "eager"])
def test_rebinding_what_was_read_traces_again(style, monkeypatch):
    scale = 1.0

    @tilewright.jit(out_idx=[1])
    def lazy():
        @T.prim_func
        def main(src: T.Tensor((1,), "float32"), dst: T.Tensor((1,), "float32")):
            with T.Kernel(1, threads=1):
                dst[0] = adjust(src[0]) * scale * settings.gain

        return main

    @tilewright.jit
    def eager(src: T.Tensor((1,), "float32")):
        dst = T.empty((1,), "float32")
        with T.Kernel(1, threads=1):
            dst[0] = adjust(src[0]) * scale * settings.gain
        return dst

    def result():
        first, second = ((lazy() if style == "lazy" else eager)(np.ones(1, np.float32))[0] for _ in range(2))
        assert first == second
        return first

    assert result() == 2
    monkeypatch.setitem(globals(), "OFFSET", 4.0)
    assert result() == 5
    scale = 2.0
    assert result() == 10
    monkeypatch.setitem(globals(), "adjust", negate)
    assert result() == -2
    monkeypatch.setattr(settings, "gain", 3.0)
    assert result() == -6


def test_an_eager_function_compiles_once_for_each_set_of_constants():
    function = tilewright.jit(shifted)
    for n in (5, 70, 5, 70):
        np.testing.assert_array_equal(function(ramp(n), n), ramp(n) + n)
        np.testing.assert_array_equal(function(tile=32, amount=0.5, src=ramp(n)), ramp(n) + 0.5)
    assert function.compile(n=5) is function.compile(ramp(5)) is not function.compile(n=5, tile=32)
    assert [param.shape for param in function.compile(n=5).params] == [[5], [], [5]]
    np.testing.assert_array_equal(function.compile(n=5)(ramp(5), 1), ramp(5) + 1)
    assert function.par_compile([{"n": 5}, {"m": 5}], ignore_error=True) == [function.compile(n=5), None]


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((ramp(4),), {}, "amount"),
        ((ramp(4), 1, 64, 0), {}, "takes at most 3 arguments"),
        ((ramp(4), 1), {"tiles": 3}, "no parameter or constant 'tiles'"),
        ((ramp(4), 1), {"src": ramp(4)}, "two values for src"),
        ((ramp(8).reshape(4, 2), 1), {}, "src.? needs 1 dimensions"),
        ((ramp(4, np.float64), 1), {}, "src needs dtype float32, but got float64"),
        (([1.0], 1), {}, "src needs a tensor, but got a list"),
    ],
)
def test_a_wrong_eager_call_names_its_cause_and_the_function(warm, args, kwargs, message):
    function = tilewright.jit(shifted)
    if warm:
        function(ramp(4), 1)
    with pytest.raises(ArgumentError, match=rf"small_kernels.py:\d+: shifted: .*{message}"):
        function(*args, **kwargs)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float16", "int64"])
def test_host_arrays_of_either_library_come_back_in_kind(dtype):
    torch = pytest.importorskip("torch")
    kernel = tilewright.compile(scale_program(T.dynamic("n"), factor=2, dtype=dtype), out_idx=[-1])
    got = kernel(ramp(7, getattr(ml_dtypes, dtype, dtype)))
    assert got.dtype.name == dtype and got.astype(float).tolist() == list(range(0, 14, 2))
    got = kernel(torch.arange(7).to(getattr(torch, dtype)))
    assert got.dtype is getattr(torch, dtype) and got.float().tolist() == list(range(0, 14, 2))
    assert kernel(torch.zeros(0).to(got.dtype)).shape == (0,)


def test_a_bound_call_sees_new_contents_and_an_unwritten_output_shows():
    @T.prim_func
    def first_only(src: T.Tensor((2,), "float32"), dst: T.Tensor((2,), "float32")):
        with T.Kernel(1, threads=1):
            dst[0] = src[1]

    source = ramp(2)
    bound = tilewright.compile(first_only, out_idx=1).bind(source)
    source[1] = 7
    np.testing.assert_array_equal(bound(), [7, np.nan])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: tilewright.compile(scale_program(4), out_idx=2), ProgramError, "scale has 2 parameters"),
        (lambda: tilewright.compile(scale_program(4), out_idx=[1, -1]), ProgramError, "twice"),
        (lambda: tilewright.compile(scale_program), ProgramError, "not of a function"),
        (lambda: tilewright.compile(scale_program(4), target="hip"), ToolchainError, "only for CUDA"),
        (lambda: tilewright.jit(out_idx=0)(increment), ProgramError, "takes no out_idx"),
        (lambda: tilewright.jit(out_ix=0)(scale_program), ProgramError, "did you mean 'out_idx'"),
        (lambda: tilewright.jit(pass_configs={"tl.fast": 1})(scale_program), ProgramError, "not a pass config"),
        (lambda: tilewright.jit(lambda: 3)(), ProgramError, "not a program"),
    ],
)
def test_a_wrong_option_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_importing_loads_nothing_heavy():
    script = "import sys, tilewright, tilewright.language; tilewright.jit; print(*sys.modules)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    loaded = set(subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split())
    assert "tilewright.kernel.jit" in loaded
    assert not loaded & {"torch", "numpy", "rich", "filelock", "tilewright.passes", "tilewright.nvidia.codegen"}


def test_the_code_in_the_docs(tmp_path):
    page = (Path(__file__).parents[2] / "docs/runtime.md").read_text()
    (script := tmp_path / "page.py").write_text("\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", page)))
    names = runpy.run_path(str(script))
    np.testing.assert_array_equal(names["kernel"](ramp(1000)), ramp(1000) / 2)


def test_the_debug_folder_may_start_at_home_and_need_not_be_writable(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tilewright.jit(scale_program, debug_root_path="~/debug")(8)
    with pytest.warns(UserWarning, match="cannot write to debug_root_path"):
        tilewright.jit(scale_program, debug_root_path=next(tmp_path.glob("debug/*.cu")))(8)


def test_par_compile_takes_a_lone_argument_without_its_tuple():
    make = tilewright.jit(scale_program)
    assert make.par_compile([8, (8,), {"n": 8}], 1) == [make(8)] * 3


def test_a_tensor_that_is_negated_lazily_is_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(ArgumentError, match="resolve_neg"):
        tilewright.compile(scale_program(1), out_idx=1)(torch.ones(1, dtype=torch.complex64).conj().imag)


def test_a_call_with_only_tensors_gets_the_defaults_whatever_came_before():
    def add(x, amount: int = 1, more=[0]):  # noqa: B006
        x: T.Tensor[[1], T.int32]
        with T.Kernel(1, threads=32):
            for i in T.Parallel(1):
                x[i] += amount + more[0]

    def add_plainly(x, amount: int = 1):
        x: T.Tensor[[1], T.int32]
        with T.Kernel(1, threads=32):
            for i in T.Parallel(1):
                x[i] += amount

    x, plain, listed = np.zeros(1, np.int32), tilewright.jit(add_plainly), tilewright.jit(add)
    for arguments in ((), (), (10,), (10,), ()):
        plain(x, *arguments)
    plain(x, amount=100)
    assert x[0] == 123
    listed(x), listed(x)
    add.__defaults__[1][0] = 1000
    listed(x)
    assert x[0] == 1126
