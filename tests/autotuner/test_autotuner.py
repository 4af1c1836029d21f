import time

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.small_kernels import increment, scale_program, shifted
from tilewright import TilewrightError
from tilewright.autotuner import AutoTuner, set_autotune_inputs
from tilewright.profiler import Profiler
from tilewright.runtime import portable

QUICK = {"warmup": 0, "rep": 0}


@pytest.fixture(autouse=True)
def timed(tmp_path, monkeypatch):
    """Each kernel takes as many milliseconds as it has blocks. Lists the kernels timed."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    kernels, real = [], Profiler.do_bench

    def do_bench(profiler, function, *args, **options):
        real(profiler, function, *args, **options)
        kernels.extend([profiler.func] * (function is None))
        return 0.5 if function else float(min(profiler.func.prim_func.body[-1].grid[0].high, 1000))

    monkeypatch.setattr(Profiler, "do_bench", do_bench)
    return kernels


def on_host(params):
    return [np.arange(param.shape[0], dtype=np.float32) for param in params]


def test_the_fastest_right_candidate_wins_and_is_remembered(timed):
    configs = [{"tile": 32}, {"tile": 128, "factor": 3.0}, {"tile": 64}, {"tile": "wide"}]
    tune = tilewright.autotune(configs, ref_prog=lambda x: x * 2, supply_prog=on_host, **QUICK)
    kernel = tune(tilewright.jit(scale_program, out_idx=[1]))(128)
    assert (kernel.config, kernel.latency, kernel.ref_latency, len(timed)) == ({"tile": 64}, 2, 0.5, 2)
    again = tune(tilewright.jit(scale_program, out_idx=[1]))
    assert again(128).config == {"tile": 64} and again(128) is again(n=128) and len(timed) == 2
    assert again(256).latency == 4


def test_giving_a_tuned_parameter_turns_tuning_off_unless_it_is_a_seed(timed):
    function, configs = tilewright.jit(scale_program, out_idx=[1]), [{"tile": 32}, {"tile": 64}]
    assert tilewright.autotune(configs)(function)(128, 16) is function(128, 16) and not timed
    seeded = tilewright.autotune(configs, do_not_specialize=["tile"], supply_prog=on_host, **QUICK)(function)
    assert seeded(128, tile=16) is function(128, 64)


def test_an_eager_function_runs_once_on_the_callers_data(timed):
    data = np.zeros(100, np.float32)
    tuned = tilewright.autotune(lambda data: [{"tile": len(data)}, {"tile": 32}], **QUICK)(tilewright.jit(increment))
    tuned(data)
    tuned(data)
    assert data.tolist() == [2] * 100 and len(timed) == 2
    tuned = tilewright.autotune([{"tile": 32}, {"tile": 128}], **QUICK)(tilewright.jit(shifted))
    assert [tuned(data, amount)[0] for amount in (1.0, 2.0)] == [3, 4] and len(timed) == 4
    assert tuned.compile(data, 1.0).config == {"tile": 128}


def test_the_object_form_with_given_inputs_and_pass_configs():
    configs = [{"tile": 32}, {"tile": 64, "pass_configs": {"tl.enable_fast_math": True}}]
    tuner = AutoTuner.from_kernel(lambda tile: scale_program(64, tile), configs).set_compile_args(out_idx=[-1])
    seen = []
    with set_autotune_inputs(np.full(64, 5, np.float32)):
        tuner.set_profile_args(ref_prog=lambda x: x, manual_check_prog=lambda got, want: seen.append(got[0] - want[0]))
        result = tuner.run(**QUICK)
    assert result.config == configs[1] and result.kernel.prim_func.options.fast_math
    np.testing.assert_array_equal(seen, np.full((2, 64), 5))


def test_a_candidate_that_hangs_while_tracing_or_running_is_skipped():
    @tilewright.jit
    def make(fault):
        while fault == "tracing":
            time.sleep(0.01)

        @T.prim_func
        def main(data: T.Tensor((4,), "float32")):
            with T.Kernel(2 if fault is None else 1, threads=1) as block:
                for i in T.serial(2**30 if fault == "running" else 1):
                    data[block] = data[block] + i

        return main

    configs = [{"fault": "tracing"}, {"fault": "running"}, {"fault": None}]
    assert tilewright.autotune(configs, timeout=1.5, supply_prog=on_host, **QUICK)(make)().config == {"fault": None}


@pytest.mark.parametrize(
    ("configs", "options", "message"),
    [
        ([], {}, "at least one dictionary"),
        ([{"tiles": 32}], {}, "did you mean 'tile'"),
        ([{"tile": 32}], {"warm_up": 1}, "did you mean 'warmup'"),
        ([{"tile": 32}], {"ref_prog": lambda x: x}, r"(?s)every configuration.*'tile': 32.*elements differ"),
    ],
)
def test_a_sweep_that_cannot_work_says_why(configs, options, message):
    with pytest.raises(TilewrightError, match=message):
        tilewright.autotune(configs, supply_prog=on_host, **options)(tilewright.jit(scale_program, out_idx=[1]))(64)


def test_a_program_survives_the_trip_to_a_worker():
    @T.prim_func
    def product(a: T.Tensor((T.dynamic("m"), 64), "float16"), c: T.Tensor((64, 64), "float32"), gain: T.float32):
        with T.Kernel(1):
            tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.annotate_layout({tile: tilewright.layout.make_swizzled_layout(tile)})
            T.fill(total, gain)
            for k in T.Pipelined(T.ceildiv(a.shape[0], 64), num_stages=2):
                T.copy(a[k * 64, 0], tile)
                T.gemm(tile, tile, total, transpose_A=True)
            T.copy(total, c)

    a, c = np.ones((100, 64), np.float16), np.zeros((64, 64), np.float32)
    tilewright.compile(product).bind(a, c, 0)()
    shipped = portable.unpack(portable.pack(product))
    assert repr(shipped) == repr(product)
    tilewright.compile(shipped)(a, c, 2)
    assert (c == 102).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"configs": None}, "needs configurations"),
        ({"backend": "evnt"}, "did you mean 'event'"),
        ({"timeout": None}, "timeout needs a number above zero"),
        ({"supply_type": "gaussian"}, "no TensorSupplyType"),
        ({"ref_prog": 2}, "ref_prog needs a function"),
    ],
)
def test_a_wrong_option_is_named_before_anything_is_compiled(options, message):
    with pytest.raises(TilewrightError, match=message):
        tilewright.autotune(**{"configs": [{"tile": 32}]} | options)(tilewright.jit(scale_program))


def test_a_misspelt_name_that_is_not_to_be_specialised_is_a_warning():
    with pytest.warns(UserWarning, match="did you mean 'tile'"):
        tilewright.autotune([{"tile": 32}], do_not_specialize=["tiel"])(tilewright.jit(scale_program))


def test_one_name_or_one_input_needs_no_list():
    options = {"do_not_specialize": "tile", "supply_prog": lambda _: np.ones(64, np.float32), **QUICK}
    tuned = tilewright.autotune([{"tile": 32}, {"tile": 64}], **options)(tilewright.jit(scale_program, out_idx=1))
    assert tuned(64, tile=16).config == {"tile": 64}
