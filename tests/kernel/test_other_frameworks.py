"""CuPy, DLPack and the CUDA array interface on a real GPU, with their stream rules."""

import os
import subprocess
import sys

import pytest

import tilewright
import tilewright.language as T
from tests.support.small_kernels import scale_program, shifted

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(60, method="thread")]

N = 4096


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def late_fill(cupy):
    """Fills an array on the current stream, long after a kernel on any other stream would have read it."""
    source = """extern "C" __global__ void late_fill(float* data, int n, float value) {
        for (const long long start = clock64(); clock64() - start < 50000000;) {}
        for (int i = threadIdx.x; i < n; i += blockDim.x) data[i] = value;
    }"""
    kernel = cupy.RawKernel(source, "late_fill")
    return lambda array, value: kernel((1,), (256,), (array, cupy.int32(array.size), cupy.float32(value)))


class InterfaceOnly:
    def __init__(self, array, stream):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | {"stream": stream.ptr}


class DLPackOnly:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def ready(cupy, **options):
    """Loading a kernel waits for the GPU, which would hide a call on the wrong stream."""
    kernel = tilewright.compile(scale_program(T.dynamic("n")), **options)
    kernel(*(cupy.zeros(N, "float32") for _ in range(2 - len(kernel.out_idx))))
    cupy.cuda.Device().synchronize()
    return kernel


def test_cupy_arrays_run_on_its_current_stream_and_come_back_in_kind(cupy, late_fill):
    kernel, x = ready(cupy, out_idx=[1]), cupy.zeros(N, "float32")
    bound = kernel.bind(x)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        for value, call in enumerate((lambda: kernel(x), bound), 1):
            late_fill(x, value)
            assert isinstance(y := call(), cupy.ndarray) and (y.get() == 2 * value).all()
        assert (tilewright.jit(shifted)(x, 0.5).get() == 2.5).all()


def test_the_array_interface_waits_for_each_stream_and_makes_each_wait(cupy, late_fill):
    kernel, x, y = ready(cupy), cupy.zeros(N, "float32"), cupy.zeros(N, "float32")
    first, second = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    cupy.cuda.Device().synchronize()
    with first:
        late_fill(x, 3)
    kernel(InterfaceOnly(x, first), InterfaceOnly(y, second))
    with second:
        assert (y.get() == 6).all()
        late_fill(y, -1)
    kernel(InterfaceOnly(x, first), InterfaceOnly(y, second))
    cupy.cuda.Device().synchronize()
    assert (y.get() == 6).all()
    made = ready(cupy, out_idx=[1])(InterfaceOnly(x, first))
    assert (cupy.asarray(made).get() == 6).all()


def test_dlpack_waits_for_the_producer(cupy, late_fill):
    kernel, x, y = ready(cupy), cupy.zeros(N, "float32"), cupy.zeros(N, "float32")
    bound = kernel.bind(DLPackOnly(x), DLPackOnly(y))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        for value, call in enumerate((lambda: kernel(DLPackOnly(x), DLPackOnly(y)), bound), 1):
            late_fill(x, value)
            call()
            assert (y.get() == 2 * value).all()


def test_an_array_of_cupy_beside_a_tensor_of_pytorch(cupy, late_fill):
    torch = pytest.importorskip("torch")
    kernel, x, y = ready(cupy), cupy.zeros(N, "float32"), torch.zeros(N, device="cuda")
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        late_fill(x, 5)
        kernel(x, y)
        assert (y == 10).all()


WITHOUT_PYTORCH = """
import sys
import cupy
from tilewright import ops
from tilewright.profiler import do_bench

a, b = (cupy.random.rand(*shape).astype("float16") for shape in ((200, 64), (64, 136)))
cupy.testing.assert_allclose(ops.matmul(a, b), a.get().astype("float32") @ b.get().astype("float32"), rtol=2e-3)
cupy.testing.assert_allclose(ops.softmax(a).get().sum(1), 1, rtol=1e-2)
assert 0 < do_bench(lambda: ops.softmax(a), 1, 5) < 5
assert "torch" not in sys.modules
"""


def test_the_ops_need_no_pytorch(cupy):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", WITHOUT_PYTORCH], env=environment, check=True)
