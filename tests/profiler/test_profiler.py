import sys
import time

import numpy as np
import pytest

import tilewright
import tilewright.language as T
import tilewright.testing
from tests.support.small_kernels import increment, scale_program
from tilewright import TensorSupplyType, TilewrightError
from tilewright.cuda import driver
from tilewright.profiler import do_bench, get_tensor_supply, supply, timing, torch_assert_close
from tilewright.runtime.params import KernelParam


def test_the_profiler_tells_a_right_reference_from_a_wrong_one():
    profiler = tilewright.compile(scale_program(100), out_idx=[1]).get_profiler(TensorSupplyType.Randn)
    profiler.assert_allclose(lambda x: x * 2)
    profiler.assert_consistent(repeat=1)
    for wrong in (lambda x: x * 3, lambda x: x[:50] * 2, lambda x: (x * 2, x), lambda x: None):
        with pytest.raises(AssertionError):
            profiler.assert_allclose(wrong)


def test_a_kernel_with_no_outputs_is_judged_by_what_it_writes():
    profiler, data = tilewright.jit(increment).compile().get_profiler(), np.zeros(5, np.float32)
    profiler.assert_allclose(lambda x: x + 1, [data])
    profiler.assert_allclose(lambda x: x.fill(1), [data])
    with pytest.raises(AssertionError, match=r"5 of 5 elements differ.*1 against 0"):
        profiler.assert_allclose(lambda x: None, [data])
    assert not data.any()


def test_dynamic_sizes_must_be_given():
    profiler, lengths = tilewright.compile(scale_program(T.dynamic("n") + 1), out_idx=[1]).get_profiler(), set()
    with pytest.raises(TilewrightError, match="n is dynamic"):
        profiler.run_once()
    profiler.do_bench(lambda x: lengths.add(len(x)), n_warmup=1, n_repeat=1, dynamic_symbolic_constraints={"n": 6})
    assert lengths == {7}


@pytest.mark.parametrize("library", ["torch", "numpy"])
@pytest.mark.parametrize(
    ("kind", "dtype", "low", "mean", "high"),
    [
        ("Integer", "float16", -2, 0, 2),
        ("Auto", "uint8", 0, 1, 2),
        ("Auto", "float8_e4m3fn", -2, 0, 2),
        ("Auto", "bfloat16", -1, 0, 1),
        ("Normal", "float32", None, -1, None),
        ("One", "int32", 1, 1, 1),
        ("Zero", "float32", 0, 0, 0),
    ],
)
def test_supplies(library, kind, dtype, low, mean, high, monkeypatch):
    tilewright.testing.set_random_seed(0)
    monkeypatch.setattr(supply, "_has_torch", lambda: library == "torch" and pytest.importorskip("torch"))
    made = get_tensor_supply(TensorSupplyType[kind])(KernelParam(T.dtype(dtype), [40, 50]))
    assert str(made.dtype).endswith(dtype) and tuple(made.shape) == (40, 50)
    values = made.double().cpu().numpy() if library == "torch" else made.astype(float)
    assert values.mean() == pytest.approx(mean, abs=0.12)
    assert low is None or (values.min(), values.max()) == pytest.approx((low, high), abs=0.02)


def test_a_fraction_of_mismatches_is_tolerated_but_nan_is_one():
    a, b = np.ones(1000), np.ones(1000)
    a[7] = np.nan
    assert torch_assert_close(a, b)
    with pytest.raises(AssertionError, match=r"the first is at \(7,\): nan against 1"):
        torch_assert_close(a, b, max_mismatched_ratio=0)


def test_do_bench_flushes_before_each_timed_run(fake_driver, monkeypatch):
    gpu, runs = fake_driver(), []
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr(timing, "_FLUSH_BYTES", 64)
    monkeypatch.setattr(driver.Device(0), "l2_bytes", 32)
    low, high = do_bench(lambda: runs.append(time.sleep(0.002)), _n_warmup=2, _n_repeat=3, quantiles=[0, 1])
    assert 2 <= low <= high and len(runs) == 6
    timed = [call for call in gpu.calls if call in ("cuMemsetD8Async", "cuEventRecord")]
    assert timed[1:] == ["cuMemsetD8Async", "cuEventRecord", "cuEventRecord"] * 3
    assert gpu.calls.count("cuMemAlloc") == gpu.calls.count("cuMemFree") == 1
    with pytest.raises(TilewrightError, match="did you mean 'cupti'"):
        do_bench(print, backend="cputi")


def test_kernel_times_leave_the_flushes_out():
    kernels = [("bitwise_not<long>", 9), ("a", 1), ("bitwise_not<bool>", 2), ("bitwise_not<long>", 9), ("a", 4)]
    assert timing.times_between_flushes(kernels) == [3, 4]
    assert timing.times_between_flushes(kernels[1:]) == []


def test_a_kernel_that_starts_early_is_not_charged_for_its_wait():
    spans = [(12, 30, 0, "third"), (0, 10, 0, "first"), (4, 15, 0, "second"), (5, 7, 1, "apart"), (40, 41, 0, "last")]
    times = timing.own_times(timing.Span(*span) for span in spans)
    assert times == [("first", 10), ("second", 5), ("apart", 2), ("third", 15), ("last", 1)]


def test_skip_markers_follow_the_gpu(fake_driver, monkeypatch):
    fake_driver(devices=["sm_86"])
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    testing = tilewright.testing
    markers = [testing.requires_cuda(), testing.requires_cuda_compute_version_ge(8), testing.requires_package("json")]
    assert [marker.args for marker in markers] == [(False,)] * 3
    markers = [testing.requires_cuda_compute_version_eq(9, 0), testing.requires_package("json", "no_such_package")]
    assert [marker.args for marker in markers] == [(True,)] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["event", "cupti", "cudagraph"])
@pytest.mark.filterwarnings("error::tilewright.diagnostics.TilewrightWarning")
def test_each_backend_sees_more_work_take_longer(backend):
    torch = pytest.importorskip("torch")
    x = torch.zeros(1 << 27, device="cuda")
    small, large = (do_bench(lambda part=part: part.add_(1), 2, 10, backend=backend) for part in (x[:1024], x))
    assert 0 < small < large / 4


def test_a_supply_type_by_name_and_quantiles_in_an_array():
    assert tilewright.compile(scale_program(4), out_idx=1).get_profiler("one").run_once().tolist() == [2] * 4
    assert len(do_bench(lambda: None, 0, 0, quantiles=np.array([0.2, 0.8]))) == 2
    with pytest.raises(TilewrightError, match="needs a function, not a NoneType"):
        do_bench(None)
