import os
import subprocess
import sys
import textwrap

import pytest

PROGRAM = """
import sys
import numpy as np
import tilelang
import tilelang.language as T
from tilelang import tvm as bundled
from tvm import DataType, tirx

@tilelang.jit(out_idx=[-1], pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def make(n):
    @T.prim_func
    def main(a: T.Tensor((n,), "int32"), b: T.Tensor((n,), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                b[i] = tirx.Min(a[i], tirx.const(DataType("int4").bits, "int32"))
    return main

def test_it():
    assert make(6)(np.arange(6, dtype=np.int32)).tolist() == [0, 1, 2, 3, 4, 4]

if __name__ == "__main__":
    test_it()
    print(sys.argv[1:])
    sys.exit(7)
"""


@pytest.fixture
def python(tmp_path):
    def run(*words):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
        return subprocess.run([sys.executable, *words], cwd=tmp_path, env=environment, text=True, capture_output=True)

    return run


@pytest.mark.parametrize("how", [["my program.py"], ["-m", "my program"]])
def test_run_passes_arguments_and_the_exit_code_through(python, tmp_path, how):
    (tmp_path / "my program.py").write_text(PROGRAM)
    done = python("-m", "tilewright", "run", *how, "--help", "-m", "--", "a b")
    assert (done.returncode, done.stdout) == (7, "['--help', '-m', '--', 'a b']\n"), done.stderr


def test_run_reaches_child_processes_and_keeps_the_users_sitecustomize(python, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customised = True")
    child = "import sys, tilelang; print(tilelang.cdiv(7, 2), sys.customised)"
    (tmp_path / "parent.py").write_text(f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])")
    assert python("-m", "tilewright", "run", "parent.py").stdout == "4 True\n"
    assert "there is no script absent.py" in python("-m", "tilewright", "run", "absent.py").stderr


def test_the_pytest_plugin_comes_before_conftest(python, tmp_path):
    (tmp_path / "conftest.py").write_text("import tilelang.testing")
    (tmp_path / "test_theirs.py").write_text(PROGRAM)
    done = python("-m", "pytest", "-q", "-p", "tilewright.compat")
    assert "1 passed" in done.stdout, done.stdout + done.stderr


def test_module_paths_and_a_real_tvm(python, tmp_path):
    (tmp_path / "tvm.py").write_text("real = True")
    script = """
        import importlib.metadata, importlib.util, sys
        import tilewright, tilewright.compat
        from tilewright.utils.tensor import torch_assert_close
        assert tilewright.math.next_power_of_2(5) == 8 and "tilelang" not in sys.modules
        tilewright.compat.install()
        tilewright.compat.install()
        import tvm, tilelang.autotuner.tuner, tilelang.layout
        from tilelang.autotuner import *
        from tilelang.carver.arch import CUDA, driver
        from tilelang.carver.template import MatmulTemplate
        from tilelang.contrib import nvcc
        from tilelang.jit import JITKernel
        from tilelang.language.fp8 import determine_fp8_type
        assert tvm.real and tilelang.tvm.DataType("float16").bits == 16
        assert tilelang.jit is tilewright.jit and JITKernel is tilewright.JITKernel and autotune is tilelang.autotune
        assert tilelang.layout.Layout is tilelang.Layout is tilewright.language.Layout
        assert tilelang.utils.tensor.torch_assert_close is torch_assert_close
        assert nvcc.get_target_compute_version("sm_86") == "8.6" and driver.get_num_sms() > 0
        assert determine_fp8_type("e5m2") == "float8_e5m2" and tilelang.__version__.startswith("0.1.15+")
        assert importlib.util.find_spec("tilelang") and not importlib.util.find_spec("tilelang.absent")
        assert importlib.metadata.version("tilelang") == tilelang.__version__
        MatmulTemplate()
    """
    last = python("-c", textwrap.dedent(script)).stderr
    assert "<string>:23: Tilewright does not have tilelang.carver.template.MatmulTemplate" in last, last


def test_a_library_may_wrap_a_private_method_as_it_is_imported(python):
    script = """
        import tilewright.compat
        tilewright.compat.install()
        from tilelang.jit.adapter.base import BaseKernelAdapter as Adapter
        original = Adapter._legalize_result_idx
        Adapter._legalize_result_idx = lambda *arguments: original(*arguments)
        print(hasattr(Adapter, "_another"))
    """
    done = python("-c", textwrap.dedent(script))
    assert done.stdout == "False\n", done.stderr


def test_the_target_names_a_compute_version():
    from tilewright.compat.paths.contrib import nvcc
    from tilewright.compat.paths.utils.target import determine_target

    assert nvcc.get_target_compute_version(determine_target("sm_80", return_object=True)) == "8.0"
    assert determine_target() == "cuda"


def test_the_names_are_found_in_tilelangs_own_modules():
    program = """
        import tilewright.compat; tilewright.compat.install()
        import tilelang.language as T
        from tilelang.cuda.intrinsics.macro import mma_macro_generator, wgmma_macro_generator
        from tilelang.language.eager import prim_func
        from tilelang.language.warp_specialize import WSSchedule
        assert prim_func is T.prim_func
        assert (WSSchedule, T.builtin.sync_threads) == (T.WSSchedule, T.sync_threads)
        assert wgmma_macro_generator.TensorCoreIntrinEmitter is T.WGMMATensorCoreIntrinEmitter
        assert mma_macro_generator.TensorCoreIntrinEmitter is T.TensorCoreIntrinEmitter
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True)
