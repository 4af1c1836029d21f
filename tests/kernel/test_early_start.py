"""Dependent launches that no program asked for: which kernels get one, where they wait, and what chains compute."""

import ctypes
import re

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.aot import hosts
from tests.kernel.test_dependent_launch import PROGRAMMATIC, attributes, read_before_the_wait, triangular_product
from tests.support import remarks
from tests.support.modes import every_mode
from tilewright.cuda import driver

N = 4096
CLUSTER_SIZE = 4
row = T.Tensor((N,), "float32")


def add(n=N, tile=1024, **options):
    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32"), z: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, tile), threads=128) as block:
            for i in T.Parallel(tile):
                z[block * tile + i] = x[block * tile + i] + y[block * tile + i]

    return tilewright.compile(main, **options)


def add_in_clusters():
    @T.prim_func
    def main(x: row, y: row, z: row):
        with T.ClusterKernel(N // 512, cluster_dims=(2, 1, 1), threads=128) as block:
            for i in T.Parallel(512):
                z[block * 512 + i] = x[block * 512 + i] + y[block * 512 + i]
            T.cluster_sync()

    return tilewright.compile(main)


def body_of(kernel):
    return kernel.get_kernel_source("sm_90a").partition("__global__")[2]


@pytest.mark.parametrize("n", [N, N + 3, T.dynamic("n")])
def test_an_elementwise_kernel_waits_before_any_access_and_has_no_read_only_load(n):
    kernel = add(n)
    assert read_before_the_wait(kernel) == [set()] and "dependent_launch" in remarks.made(kernel)
    assert not re.search(r"__restrict__|\.nc\b|launch_dependents", kernel.get_kernel_source("sm_90a"))
    assert "griddepcontrol" not in (older := kernel.get_kernel_source("sm_80")) and "__restrict__" in older


def test_the_loads_of_a_short_loop_still_come_before_its_stores():
    accesses = re.findall(r"&([xyz])\[|(for) \(int round", body_of(add()))
    assert ["".join(found) for found in accesses] == ["for", "x", "y", "for", "z"]


@every_mode
@pytest.mark.parametrize("in_place", [False, True])
def test_loads_that_move_change_no_result(mode, in_place):
    x, y = np.arange(N, dtype="f4"), np.arange(N, dtype="f4") % 7
    want, z = x + y, x if in_place else np.zeros(N, "f4")
    mode.run(add(tile=2048), x, y, z)
    assert (z == want).all()


def test_a_product_readies_its_barriers_first_and_draws_tiles_after_the_wait():
    kernel = triangular_product(None, starts_from_zero=True)
    assert remarks.planned(kernel).persistence == "dynamic" and read_before_the_wait(kernel) == [set()]
    calls = re.findall(r"tma_prefetch|mbarrier_init|griddepcontrol.wait|tma_load|atomic_add", body_of(kernel))
    assert list(dict.fromkeys(calls))[:3] == ["tma_prefetch", "mbarrier_init", "griddepcontrol.wait"]


def with_feature(feature):
    @T.prim_func
    def main(x: row, y: row):
        with T.Kernel(1, threads=128):
            if feature == "trigger":
                T.pdl_trigger()
            elif feature == "call":
                y[0] = T.call_extern("float32", "__ldg", T.address_of(x[0]))
            elif feature == "L1":
                T.prefetch_l1(x[0])
            elif feature == "grid barrier":
                T.sync_grid()
            elif feature == "load after a store":
                y[T.get_thread_binding() + 128] = 0
            y[T.get_thread_binding()] = x[T.get_thread_binding()]

    return tilewright.compile(main)


@pytest.mark.parametrize("feature", ["trigger", "call", "L1", "grid barrier", "load after a store"])
def test_a_kernel_takes_its_turn_if_a_wait_could_fail_it_or_slow_it(feature):
    assert read_before_the_wait(with_feature(None)) == [set()]
    assert read_before_the_wait(with_feature(feature)) == [None]


def test_a_long_loop_and_a_flag_keep_read_only_loads():
    for kernel in (add(1 << 22, tile=4096), add(compile_flags="--restrict")):
        assert read_before_the_wait(kernel) == [None] and "__restrict__" in body_of(kernel)


@pytest.mark.parametrize("way", ["call", "bound"])
def test_a_graph_gets_an_ordinary_launch(cuda, way):
    kernel, tensors = add(), [cuda.zeros(N) for _ in "xyz"]
    cuda.use_stream(5)
    call = kernel.bind(*tensors) if way == "bound" else lambda: kernel(*tensors)
    for captured in (6, 5, 6):
        cuda.gpu.capture(captured)
        for _ in range(4):
            call()
    assert attributes(cuda.gpu) == [{PROGRAMMATIC}] * 4 + [set()] * 4 + [{PROGRAMMATIC}] * 4


def test_a_graph_keeps_the_launchs_clusters(cuda):
    kernel, tensors = add_in_clusters(), [cuda.zeros(N) for _ in "xyz"]
    cuda.use_stream(5)
    kernel(*tensors)
    cuda.gpu.capture(5)
    kernel(*tensors)
    assert attributes(cuda.gpu) == [{CLUSTER_SIZE, PROGRAMMATIC}, {CLUSTER_SIZE}]


def test_a_library_makes_an_ordinary_launch_in_a_graph(fake_driver, monkeypatch, tmp_path):
    gpu = fake_driver(devices=["sm_90"])
    folder = tilewright.export({"add": add()}, tmp_path / "bundle", ["sm_90a"])
    (source := tmp_path / "main.c").write_text(
        '#include "kernels.h"\nvoid fake_capture(int, void *);\n'
        "int add(void) { return kernels_add((void *)5, (float *)0x10000, (float *)0x20000, (float *)0x30000); }\n"
        "int main(void) { return add() || (fake_capture(1, (void *)5), add()); }"
    )
    hosts.gcc(source, f"-I{folder}/include", folder / "lib/libkernels.a", gpu.path, "-o", tmp_path / "main")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(gpu.path.parent))
    hosts.run(tmp_path / "main")
    assert attributes(gpu) == [{PROGRAMMATIC}, set()]


def late_copy(shape, dtype):
    """Lets the next kernel start at once, and only much later reads its source and writes its target."""
    size = int(np.prod(shape))

    @T.prim_func
    def main(source: T.Tensor((size,), dtype), target: T.Tensor((size,), dtype), clock: row):
        with T.Kernel(4, threads=256) as block:
            T.pdl_trigger()
            zero = T.alloc_var("int32")
            for _ in T.serial(200):
                zero = T.int32(T.atomic_add(clock[zero + T.get_thread_binding()], 0.0, return_prev=True))
            for step in T.serial(size // 1024):
                at = (step * 4 + block) * 256 + T.get_thread_binding()
                target[at] = source[at + zero]

    kernel = tilewright.compile(main)
    return lambda source, target, clock: kernel(source.view(-1), target.view(-1), clock)


def exported(kernel, folder):
    import torch

    folder = tilewright.export({"it": kernel}, folder, [driver.current_device().architecture.name])
    function = ctypes.CDLL(str(folder / "lib/libkernels.so")).kernels_it

    def call(*tensors):
        stream = torch.cuda.current_stream().cuda_stream
        assert function(*map(ctypes.c_void_p, (stream, *(tensor.data_ptr() for tensor in tensors)))) == 0

    return call


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["default stream", "own stream", "graph", "library"])
@pytest.mark.parametrize("work", ["add", "clusters", "product"])
def test_a_chain_beside_kernels_that_trigger_at_once(work, way, tmp_path):
    """The kernel reads what the one before writes late, and overwrites what that one reads late."""
    import torch

    if work != "product":
        kernel, shape, dtype, rule = add() if work == "add" else add_in_clusters(), (N,), torch.float32, torch.add
    else:
        kernel, shape, dtype = triangular_product(None, starts_from_zero=True), (512, 512), torch.float16
        lower = torch.ones(8, 8, device="cuda").tril().kron(torch.ones(64, 64, device="cuda"))

        def rule(a, b):
            return (a * lower) @ b.float().T

    kernel = exported(kernel, tmp_path) if way == "library" else kernel
    name, rounds = str(dtype).removeprefix("torch."), 12
    feed, save = late_copy(shape, name), late_copy(shape, "float32")
    given = torch.randint(-2, 3, (rounds + 1, *shape), device="cuda").to(dtype)
    x, y, z = torch.zeros_like(given[0]), given[-1].clone(), torch.zeros(shape, device="cuda")
    saved, clock = torch.zeros(rounds, *shape, device="cuda"), torch.zeros(N, device="cuda")

    def chain():
        for number in range(rounds):
            feed(given[number], x, clock)
            kernel(x, y, z)
            save(z, saved[number], clock)
            kernel(y, y, z)
            kernel(y, y, z)  # it shares its tile counter with the launch before

    chain()
    with torch.cuda.stream(torch.cuda.default_stream() if way == "default stream" else torch.cuda.Stream()):
        if way == "graph":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                chain()
        torch.cuda.synchronize()
        saved.zero_()
        torch.cuda._sleep(10**7)  # so that all are queued before the first runs
        graph.replay() if way == "graph" else chain()
    torch.cuda.synchronize()
    assert torch.equal(saved, torch.stack([rule(each, y) for each in given[:-1]])) and torch.equal(z, rule(y, y))


@pytest.mark.gpu
def test_it_still_follows_copies_and_events():
    import torch

    kernel, other, size = add(1 << 22), torch.cuda.Stream(), 1 << 22
    on_host = [torch.full((size,), float(number)).pin_memory() for number in range(6)]
    x, y, *sums = (torch.zeros(size, device="cuda") for _ in range(2 + len(on_host)))
    kernel(x, y, sums[0])
    for number, total in enumerate(sums):
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            torch.cuda._sleep(10**6 * (number % 2))
            y.fill_(10 * number)
        x.copy_(on_host[number], non_blocking=True)
        torch.cuda.current_stream().wait_stream(other)
        kernel(x, y, total)
    assert [total.unique().tolist() for total in sums] == [[11 * number] for number in range(len(sums))]


@pytest.mark.gpu
def test_it_sees_stores_to_lines_that_the_kernel_before_had_in_l1():
    """Each block of the first reads all even elements while the second is resident. Then one writes the odd ones."""
    import torch

    blocks = driver.current_device().sm_count
    line, lines = T.Tensor((256,), "float32"), T.Tensor((blocks, 256), "float32")

    @T.prim_func
    def writer(x: line, seen: lines, clock: lines, value: T.float32):
        with T.Kernel(blocks, threads=128) as block:
            T.pdl_trigger()
            thread, zero = T.get_thread_binding(), T.alloc_var("int32")
            for _ in T.serial(2):
                for _ in T.serial(T.if_then_else(block == 0, 300, 50)):
                    zero = T.int32(T.atomic_add(clock[block, zero + thread], 0.0, return_prev=True))
                seen[block, thread] = x[2 * thread + zero]
            if block == 0:
                x[2 * thread + 1 + zero] = value

    @T.prim_func
    def reader(x: line, seen: lines):
        with T.Kernel(blocks, threads=128) as block:
            T.copy(x, seen[block, :])

    write, read = tilewright.compile(writer), tilewright.compile(reader)
    assert read_before_the_wait(read) == [set()]
    x, (spare, clock, *seen) = torch.zeros(256, device="cuda"), torch.zeros(10, blocks, 256, device="cuda")
    for _ in range(2):  # the first round loads the kernels
        torch.cuda._sleep(10**7)
        for number, each in enumerate(seen):
            write(x, spare, clock, float(number))
            read(x, each)
    assert [each[:, 1::2].unique().tolist() for each in seen] == [[number] for number in range(len(seen))]
