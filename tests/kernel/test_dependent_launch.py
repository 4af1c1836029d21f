"""T.pdl_sync and T.pdl_trigger: where the wait stands, what is launched, and what a chain computes."""

import ctypes
import re
from dataclasses import replace

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.aot import hosts
from tests.support import remarks
from tests.support.modes import every_mode
from tilewright.cuda import driver
from tilewright.diagnostics import InternalError, ProgramError
from tilewright.ir.traverse import contains, effects, kernels
from tilewright.nvidia.sync import LaunchWait
from tilewright.passes import pipeline
from tilewright.passes.lower import verify

N, BLOCKS = 512, 4
PROGRAMMATIC = 6
row = T.Tensor((N,), "float32")


def chain(rounds, delay=1):
    """Each launch triggers at once and is slow to store, so the next would miss the stores if it did not wait."""

    @T.prim_func
    def main(x: row, spare: row, weights: row):
        for _ in T.serial(rounds):
            for source, target in ((x, spare), (spare, x)):
                with T.Kernel(BLOCKS) as block:
                    held = T.alloc_fragment((128,), "float32")
                    T.pdl_trigger()
                    T.copy(weights[block * 128], held)
                    T.pdl_sync()
                    for i in T.Parallel(128):
                        total = T.alloc_var("float32", init=source[(block + 1) % BLOCKS * 128 + i])
                        for _ in T.serial(delay):
                            total += held[i]
                        target[block * 128 + i] = total

    return tilewright.compile(main)


def after_chain(x, weights, rounds, delay):
    for _ in range(2 * rounds):
        x = np.roll(x, -128) + delay * weights
    return x


def inputs():
    return np.arange(N, dtype="f4"), np.zeros(N, "f4"), np.arange(N, dtype="f4") % 3


def read_before_the_wait(kernel):
    """The names of the tensors, for each launch. None for one that waits its turn."""
    found = []
    for launch in kernels(remarks.lowered(kernel)):
        places = [place for place, stmt in enumerate(launch.body) if contains((stmt,), LaunchWait)]
        assert len(places) == (launch.read_early is not None)
        touched = effects(*launch.body[: places[0]]).buffers if places else ()
        found.append({buffer.name for buffer in touched if buffer.scope.value == "global"} if places else None)
    return found


@every_mode
def test_a_chain_sees_every_store(mode):
    rounds, delay = (20, 2000) if mode.gpu else (2, 2)
    mode.run(chain(rounds, delay), *(arguments := inputs()))
    assert (arguments[0] == after_chain(inputs()[0], arguments[2], rounds, delay)).all()


def test_weights_load_before_the_wait_and_no_load_can_cross_it():
    kernel = chain(1)
    assert read_before_the_wait(kernel) == [{"weights"}] * 2
    assert "dependent_launch" in remarks.made(kernel) - remarks.missed(kernel)
    assert "__restrict__" not in kernel.get_kernel_source("sm_90a")
    assert "griddepcontrol" not in (older := kernel.get_kernel_source("sm_80")) and "__restrict__" in older


def test_a_small_grid_leaves_registers_to_the_kernels_beside_it():
    assert "__launch_bounds__(128)" in chain(1).get_kernel_source("sm_90a")
    assert "__launch_bounds__(128, 1)" in chain(1).get_kernel_source("sm_80")


def with_start(start):
    @T.prim_func
    def main(x: row, y: row, weights: row, made: row):
        for i in T.Parallel(N):
            made[i] = 1
        with T.Kernel(1) as block:
            held = T.alloc_fragment((N,), "float32")
            T.copy(weights, held)
            if start == "write":
                y[0] = 7
            elif start == "read":
                for i in T.Parallel(N):
                    held[i] *= made[i]
            elif start == "address":
                T.annotate_restrict_buffers(x)
                held[0] += 0 * x[0]
            elif start == "prefetch":
                T.prefetch_l1(x[0])
            elif start == "return":
                if x[block] < 0:
                    T.thread_return()
            elif start == "branch":
                if T.get_thread_binding() < 32:
                    T.pdl_sync()
            elif start == "loop":
                for i in T.Parallel(N):
                    T.pdl_sync()
                    held[i] += 0 * x[i]
            T.pdl_sync()
            for i in T.Parallel(N):
                y[i] = x[i] * held[i]

    return tilewright.compile(main)


STARTS = {"write": "writes y", "read": "writes made", "address": "address", "return": "without waiting"}
STARTS |= {"branch": "a branch", "loop": "a loop", "prefetch": "L1"}


@pytest.mark.parametrize(("start", "reason"), STARTS.items())
def test_the_wait_moves_up_past_what_an_earlier_kernel_could_disturb(start, reason):
    kernel = with_start(start)
    assert read_before_the_wait(kernel) == [set(), {"weights"}]
    (remark,) = (found for found in kernel.remarks("sm_90a") if found.name == "dependent_launch" and found.missed)
    assert reason in remark.message


@every_mode
@pytest.mark.parametrize("start", STARTS)
def test_a_wait_that_moves_changes_no_result(mode, start):
    x, y, weights = inputs()
    mode.run(with_start(start), x, y, weights, np.zeros(N, "f4"))
    assert (y == x * weights).all()


def test_a_pass_that_moved_a_load_past_the_wait_would_be_caught():
    launch = kernels(remarks.lowered(chain(1)))[0]
    wait = next(stmt for stmt in launch.body if isinstance(stmt, LaunchWait))
    late = replace(launch, body=(*(stmt for stmt in launch.body if stmt is not wait), wait))
    assert not list(verify.faults(launch))
    with pytest.raises(InternalError, match="touched before the wait"):
        pipeline.STAGES[-1].verify(late)


@every_mode
def test_the_last_elements_of_an_unaligned_load_come_after_the_wait(mode):
    odd = T.Tensor((1027,), "float16")

    @T.prim_func
    def main(x: odd, weights: odd, y: T.Tensor((1024,), "float16")):
        with T.Kernel(1):
            held = T.alloc_fragment((1024,), "float16")
            T.copy(weights[3], held)
            T.pdl_sync()
            for i in T.Parallel(1024):
                y[i] = x[i + 3] + held[i]

    kernel, x = tilewright.compile(main), np.arange(1027, dtype="f2") % 100
    mode.run(kernel, x, 2 * x, y := np.zeros(1024, "f2"))
    assert (y == 3 * x[3:]).all()
    assert "x_end" in kernel.get_kernel_source("sm_90a") and read_before_the_wait(kernel) == [{"weights"}]


def triangular_product(place, starts_from_zero=False):
    """Its tiles are uneven, so on Hopper a producer draws them from a counter."""
    square = (512, 512)

    @T.prim_func
    def main(a: T.Tensor(square, "float16"), b: T.Tensor(square, "float16"), c: T.Tensor(square, "float32")):
        with T.Kernel(8, 8) as (column, line):
            left, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            if place == "first":
                T.pdl_sync()
            T.clear(total) if starts_from_zero else T.copy(b[line * 64, column * 64], total)
            if place == "later":
                T.pdl_sync()
            for step in T.Pipelined(line + 1, num_stages=2):
                T.copy(a[line * 64, step * 64], left)
                T.copy(b[column * 64, step * 64], right)
                T.gemm(left, right, total, transpose_B=True)
            if place:
                T.pdl_trigger()
            T.copy(total, c[line * 64, column * 64])

    return tilewright.compile(main)


@pytest.mark.parametrize("place", ["first", "later"])
def test_a_product_keeps_its_producer_and_counter_behind_the_wait(place):
    kernel = triangular_product(place)
    assert str(remarks.planned(kernel).roles) == str(remarks.planned(triangular_product(None)).roles)
    assert remarks.planned(kernel).producer and remarks.planned(kernel).persistence == "dynamic"
    assert read_before_the_wait(kernel) == [set()]
    body = kernel.get_kernel_source("sm_90a").partition("__global__")[2]
    calls = re.findall(r"mbarrier_init\w*|griddepcontrol.wait|launch_dependents", body)
    assert calls[0].startswith("mbarrier_init") and calls[-2:] == ["griddepcontrol.wait", "launch_dependents"]


@every_mode
def test_a_dependent_product_is_right(mode):
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 512, 512)).astype("f2")
    mode.run(triangular_product("first"), a, b, c := np.zeros((512, 512), "f4"))
    assert (c == b + (a * np.kron(np.tri(8), np.ones((64, 64)))) @ b.T).all()


@T.prim_func
def mixed(x: row):
    with T.Kernel(1):
        T.pdl_trigger()
        x[0] = 1
    with T.Kernel(1):
        T.pdl_sync()
        x[1] = x[0]
    with T.Kernel(2) as block:
        T.pdl_sync()
        T.sync_grid()
        x[2 + block] = x[1]


def attributes(gpu):
    return [set(launch.attributes) for launch in gpu.launches]


def test_only_a_kernel_that_waits_is_launched_early(cuda):
    kernel, x = tilewright.compile(mixed), cuda.zeros(N)
    kernel(x)
    kernel(x)
    cuda.use_stream(5)
    bound = kernel.bind(x)
    cuda.gpu.capture(5)
    bound()
    assert attributes(cuda.gpu) == [set(), {PROGRAMMATIC}, {2}] * 3


@pytest.mark.parametrize(("card", "early"), [("sm_90", {PROGRAMMATIC}), ("sm_80", set())])
def test_a_bundle_launches_early_where_its_code_waits(fake_driver, monkeypatch, tmp_path, card, early):
    gpu = fake_driver(devices=[card])
    folder, x = tilewright.export(mixed, tmp_path / "bundle"), gpu.array(np.zeros(N, "f4"))
    tilewright.load(folder).mixed(x)
    (source := tmp_path / "main.c").write_text(
        '#include "kernels.h"\nint main(void) { return kernels_mixed(0, (float *)64); }'
    )
    hosts.gcc(source, f"-I{folder}/include", folder / "lib/libkernels.a", "-o", tmp_path / "main")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(gpu.path.parent))
    hosts.run(tmp_path / "main")
    assert attributes(gpu) == [set(), early, {2}] * 2


@pytest.mark.parametrize("call", [T.pdl_sync, T.pdl_trigger])
def test_outside_a_kernel_they_are_errors(call):
    def main(x: row):
        call()
        with T.Kernel(1):
            x[0] = 1

    with pytest.raises(ProgramError, match="outside any kernel"):
        tilewright.compile(T.prim_func(main))


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["graph", "library"])
def test_a_chain_beside_other_kernels(way, tmp_path):
    import torch

    kernel, tensors = chain(5, 2000), [torch.from_numpy(array).cuda() for array in inputs()]
    if way == "library":
        folder = tilewright.export({"chain": kernel}, tmp_path, [driver.current_device().architecture.name])
        function = ctypes.CDLL(str(folder / "lib/libkernels.so")).kernels_chain

    def step():
        tensors[0].add_(1)
        if way == "library":
            stream = torch.cuda.current_stream().cuda_stream
            assert function(*map(ctypes.c_void_p, (stream, *(tensor.data_ptr() for tensor in tensors)))) == 0
        else:
            kernel(*tensors)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    graph.replay()
    graph.replay()
    want, _, weights = inputs()
    for _ in range(3):
        want = after_chain(want + 1, weights, 5, 2000)
    assert (tensors[0].cpu().numpy() == want).all()
