"""The C functions, against the stand-in driver. Where Python can make the same call, both must launch the same."""

import ctypes
import dataclasses
import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.aot import hosts, programs
from tests.support import plans
from tilewright.aot import c_header, contents, exporting, manifest
from tilewright.cuda import driver, fatbin
from tilewright.cuda.architecture import architecture
from tilewright.cuda.compiler import find_compiler
from tilewright.cuda.targets import parse_architectures
from tilewright.diagnostics import ProgramError, TilewrightWarning
from tilewright.ir.program import Program
from tilewright.ops.programs.gemm import gemm
from tilewright.passes import lowerings
from tilewright.runtime import plan, planning

ARGUMENT, NO_DRIVER, GPU, CUDA, MEMORY = range(1, 6)
C_TYPES = {"float": ctypes.c_float, "double": ctypes.c_double, "int": ctypes.c_int}
n = T.dynamic("n")


@T.prim_func
def staged(data: T.Tensor((n,), "float32"), rounds: T.int32, share: T.int32):
    spare = T.alloc_global((2 * n,), "float32")
    for turn in T.serial(rounds):
        with T.Kernel(T.ceildiv(n, 32), threads=32) as block:
            for i in T.Parallel(32):
                spare[block * 32 + i] = data[block * 32 + i] + turn
    if rounds > 1:
        with T.Kernel(1, n // share, threads=64) as (_, row):
            data[row] = spare[row]


@T.prim_func
def scalars(
    out: T.Tensor((1,), "float64"),
    a: T.float16,
    b: T.bfloat16,
    c: T.float32,
    d: T.float64,
    stream: T.int8,
    union: T.uint64,
    größe: T.bool,
):
    with T.Kernel(1, threads=32):
        out[0] = (
            T.float64(a) + T.float64(b) + T.float64(c) + d + T.float64(stream) + T.float64(union) + T.float64(größe)
        )


@T.prim_func
def barrier(data: T.Tensor((n,), "int32")):
    with T.Kernel(n, threads=1024) as block:
        data[block] = 1
        T.sync_grid()


@T.prim_func
def paired(data: T.Tensor((n,), "int32")):
    with T.ClusterKernel(n, cluster_dims=2) as block:
        data[block] = T.block_rank_in_cluster()


def any_view(dtype):
    shape, strides = ([T.dynamic(f"{name}{axis}_{dtype}") for axis in range(2)] for name in ("extent", "stride"))
    return T.StridedTensor(shape, strides, dtype)


@T.prim_func
def both_cleared(a: any_view("float32"), b: any_view("float16")):
    with T.Kernel(1, threads=1):
        a[0, 0], b[0, 0] = 0, 0


@T.prim_func
def reversed_in_place(data: T.Tensor((n,), "float32")):
    with T.Kernel(1):
        tile = T.alloc_shared((n,), "float32")
        T.copy(data, tile)
        for i in T.Parallel(n):
            data[i] = tile[n - 1 - i]


@T.prim_func
def rows_cleared(rows: T.Tensor((n,), T.ptr)):
    with T.Kernel(n) as block:
        T.clear(T.make_tensor(rows[block], (256,), "float32"))


PROGRAMS = staged, scalars, barrier, paired, both_cleared, reversed_in_place, rows_cleared, programs.doubled
KERNELS = {
    "gemm": gemm(None, 128, None, "float16", block_m=64, block_n=64, block_k=32, stages=2, threads=128),
    **{program.name: tilewright.compile(program) for program in PROGRAMS},
}


class Library:
    """A bundle's C functions, in this process. Each copy of the file has state of its own."""

    def __init__(self, folder, copy):
        self._kernels, self._library = (
            manifest.read(folder)["kernels"],
            ctypes.CDLL(shutil.copy(folder / "test.so", copy)),
        )
        self._library.kernels_last_error.restype = ctypes.c_char_p
        self.load, self.variable = self._library.kernels_load, self._library.kernels_variable

    def __call__(self, name, *args, stream=0):
        def c_type(text):
            return ctypes.c_void_p if "*" in text else C_TYPES.get(text) or getattr(ctypes, f"c_{text[:-2]}")

        listed = c_header.parameters(self._kernels[name]["signature"])
        values = [c_type(p.c_type)(getattr(arg, "address", arg)) for p, arg in zip(listed, args, strict=True)]
        return getattr(self._library, f"kernels_{name}")(ctypes.c_void_p(stream), *values)

    @property
    def error(self):
        return self._library.kernels_last_error().decode()


def with_test_library(folder):
    sources = [folder / "src/kernels.c", programs.SOURCES / "redirect.c"]
    checks = ["-std=c99", "-pedantic", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"]
    hosts.gcc(*checks, "-shared", "-fPIC", *sources, "-Wl,--wrap=dlopen", "-ldl", "-lm", "-o", folder / "test.so")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return with_test_library(tilewright.export(KERNELS, tmp_path_factory.mktemp("bundle"), libraries=False))


@pytest.fixture
def library(folder, tmp_path):
    return Library(folder, tmp_path)


def zeros(gpu, *shape, dtype=np.float32, offset=0, device=0):
    flat = np.zeros(np.prod(shape, dtype=int) + 64, dtype)
    start = -flat.ctypes.data % 16 // flat.itemsize + offset
    return gpu.array(flat[start : start + np.prod(shape, dtype=int)].reshape(shape), device)


def launched(gpu, call, *tensors):
    """The launches, less the names of functions and the addresses of memory that the call itself provides."""
    gpu.clear()
    assert not call()
    own = {tensor.address for tensor in tensors}

    def plain(data):
        is_private = len(data) == 8 and 2**40 < (value := int.from_bytes(data, "little")) < 2**48 and value not in own
        return "private" if is_private else data

    return [dataclasses.replace(it, function="", parameters=tuple(map(plain, it.parameters))) for it in gpu.launches]


def three_ways(gpu, folder, library, name, *args, sizes=()):
    tensors = [arg for arg in args if hasattr(arg, "address")]
    from_c = launched(gpu, lambda: library(name, *args, *sizes), *tensors)
    assert from_c == launched(gpu, lambda: tilewright.compile(KERNELS[name].prim_func)(*args), *tensors)
    assert from_c == launched(gpu, lambda: tilewright.load(folder)[name](*args), *tensors)
    return from_c


@pytest.mark.parametrize("device", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("m", "k"), [(3000, 4096), (70, 40), (70, 333), (0, 64)])
def test_a_gemm_is_launched_as_the_jit_launches_it(fake_driver, folder, library, device, m, k):
    gpu = fake_driver(devices=[device])
    a, b, c = (zeros(gpu, *shape, dtype=np.float16) for shape in ((m, k), (128, k), (m, 128)))
    launches = three_ways(gpu, folder, library, "gemm", a, b, c, None, None, sizes=(m, k))
    assert len(launches) == bool(m)
    if m and k % 8 == 0:
        assert any(len(data) == 128 for data in launches[0].parameters) == (device == "sm_90")


@pytest.mark.parametrize(("k", "offset"), [(0, 0), (64, 1)])
def test_empty_and_unaligned_tensors_take_the_variant_that_assumes_nothing(fake_driver, folder, library, k, offset):
    gpu, last = fake_driver(), manifest.read(folder)["kernels"]["gemm"]["variants"]["sm_90a"][-1]
    a, b, c = (zeros(gpu, *shape, dtype=np.float16, offset=offset) for shape in ((9, k), (128, k), (9, 128)))
    assert library("gemm", a if k else None, b, c, None, None, 9, k) == 0
    tilewright.load(folder).gemm(a, b, c, None, None)
    assert (last["aligned"], last["divisors"]) == ([], [0, 0])
    assert [it.function for it in gpu.launches] == [plan.launches(last["plan"]["steps"])[0]["function"]] * 2


def test_a_launch_asks_for_the_shared_memory_that_its_sizes_need(fake_driver, folder, library):
    gpu = fake_driver()
    for size in (100, 30000):
        (launch,) = three_ways(gpu, folder, library, "reversed_in_place", zeros(gpu, size), sizes=[size])
        assert launch.shared_bytes == 4 * size
    assert library("reversed_in_place", zeros(gpu, 60000), 60000) and "run-time size" in library.error


def test_a_table_of_addresses_is_passed_as_any_tensor_is(fake_driver, folder, library):
    gpu = fake_driver()
    assert len(three_ways(gpu, folder, library, "rows_cleared", zeros(gpu, 3, dtype=np.int64), sizes=[3])) == 1


@pytest.mark.parametrize(("rounds", "count"), [(0, 0), (1, 1), (3, 4)])
def test_host_loops_branches_and_scratch(fake_driver, folder, library, rounds, count):
    data = zeros(gpu := fake_driver(), 100)
    assert len(three_ways(gpu, folder, library, "staged", data, rounds, 7, sizes=[100])) == count
    gpu.clear()
    library("staged", data, rounds, 7, 100)
    used = [name for name in gpu.calls if name.startswith(("cuMem", "cuLaunch"))]
    assert used == ["cuMemAllocAsync", *["cuLaunchKernelEx"] * count, "cuMemFreeAsync"]


def test_scalars_of_every_kind(fake_driver, folder, library):
    out = zeros(gpu := fake_driver(), 1, dtype=np.float64)
    (launch,) = three_ways(gpu, folder, library, "scalars", out, 0.1, -0.3, 0.7, 0.9, -5, 2**64 - 2, True)
    assert {np.float16(0.1).tobytes(), ml_dtypes.bfloat16(-0.3).tobytes(), b"\xfb"} <= set(launch.parameters)


@pytest.mark.parametrize("device", ["sm_80", "sm_90"])
def test_clusters_are_launched_where_the_gpu_has_them(fake_driver, folder, library, device):
    data = zeros(gpu := fake_driver(devices=[device]), 8, dtype=np.int32)
    (launch,) = three_ways(gpu, folder, library, "paired", data, sizes=[8])
    assert launch.cluster == ((2, 1, 1) if device == "sm_90" else None)
    assert library("paired", data, 7) == ARGUMENT and "a multiple of the cluster's" in library.error


@pytest.mark.parametrize(("offset", "copies"), [(0, 0), (5, 0), (-5, 0), (4, 1), (-1, 1)])
def test_an_input_that_overlaps_is_copied_unless_the_work_is_in_place(fake_driver, library, offset, copies):
    gpu, seen = fake_driver(), []
    memory = zeros(gpu, 16)
    memory.host[:] = range(16)
    gpu.on_launch(lambda launch: seen.append(ctypes.string_at(launch.integer(0), 20)))
    source, target = memory.address + 20, memory.address + 20 + 4 * offset
    assert library("doubled", source, target, 5) == 0
    (launch,) = gpu.launches
    assert seen == [memory.host[5:10].tobytes()] and launch.integer(1) == target
    assert (launch.integer(0) != source, launch.integer(0) % 16) == (bool(copies), source % 16)
    assert gpu.calls.count("cuMemcpyDtoDAsync") == gpu.calls.count("cuMemFreeAsync") == copies


def test_written_views_are_refused_exactly_if_they_share_a_byte(fake_driver, library):
    fake_driver()
    random, memory = np.random.default_rng(0), np.zeros(4096, np.float32)

    def view(dtype):
        shape, strides = random.integers(0, 5, 2), random.choice([0, 1, 2, 3, 8, 16, 24], 2)
        size = np.dtype(dtype).itemsize
        return np.ndarray(shape, dtype, memory, size * random.integers(8), size * strides), [*shape, *strides]

    verdicts = []
    for _ in range(1000):
        (a, a_sizes), (b, b_sizes) = view("float32"), view("float16")
        status = library("both_cleared", a.ctypes.data, b.ctypes.data, *a_sizes, *b_sizes)
        verdicts.append(status)
        assert status == (ARGUMENT if np.shares_memory(a, b) else 0)
    assert set(verdicts) == {0, ARGUMENT} and library.error.endswith(
        "a and b overlap in memory, and the kernel writes both"
    )


def test_a_grid_barrier_is_cooperative_and_must_be_resident(fake_driver, folder, library):
    data = zeros(gpu := fake_driver(sm_count=4), 8, dtype=np.int32)
    assert three_ways(gpu, folder, library, "barrier", data, sizes=[8])[0].cooperative
    assert library("barrier", data, 9) == ARGUMENT
    assert "all 9 blocks" in library.error and "at most 8" in library.error


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((4096, 1, 1, -1), "n needs to be from 0 to 2147483647"),
        ((4096, 1, 1, 2**31), "but is 2147483648"),
        ((None, 1, 1, 5), "data is NULL"),
        ((4098, 1, 1, 5), "data needs an address that 4 divides"),
        ((4096, 2, 0, 5), "divides by zero"),
        ((4096, 2, 1, 70000), "the grid is (1, 70000, 1)"),
    ],
)
def test_a_refused_call_does_nothing_even_if_its_first_launches_are_fine(fake_driver, library, args, message):
    gpu = fake_driver()
    assert library("staged", *args) == ARGUMENT
    assert library.error.startswith("staged: ") and message in library.error
    assert not gpu.launches and "cuMemAllocAsync" not in gpu.calls


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"devices": ["sm_75"]}, GPU, "this GPU is sm_75, and the bundle was built for sm_80, sm_90a"),
        ({"devices": ["sm_100"]}, GPU, "this GPU is sm_100"),
        ({"devices": []}, NO_DRIVER, "CUDA_ERROR_NO_DEVICE"),
        ({"missing": ["cuLaunchKernelEx"]}, NO_DRIVER, "it has no cuLaunchKernelEx"),
        ({"failing": {"cuModuleLoadData": 200}}, CUDA, "CUDA_ERROR_INVALID_IMAGE"),
        ({"failing": {"cuMemAllocAsync": 2}}, MEMORY, "cuMemAllocAsync failed"),
        ({"failing": {"cuLaunchKernelEx": 700}}, CUDA, "cuLaunchKernelEx failed with CUDA_ERROR_ILLEGAL_ADDRESS"),
    ],
)
def test_failures_are_statuses(fake_driver, library, options, status, message):
    gpu = fake_driver(**options)
    assert library("staged", 4096, 2, 1, 5) == status and message in library.error
    assert gpu.calls.count("cuMemFreeAsync") == ("cuLaunchKernelEx" in gpu.calls)


def test_no_driver_and_a_failure_that_passes(fake_driver, folder, library, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_DRIVER", str(tmp_path / "absent.so"))
    assert library.load() == NO_DRIVER and "no NVIDIA driver" in library.error
    fake_driver(missing=["cuCtxGetId", "cuTensorMapEncodeTiled"], devices=["sm_86"]).fail("cuModuleLoadData", 2)
    again = Library(folder, tmp_path / "again.so")
    assert [again("doubled", 4096, 8192, 5) for _ in range(2)] == [MEMORY, 0]


def test_a_gpu_with_too_little_shared_memory_is_told_so(fake_driver, tmp_path):
    kernel = gemm(128, 128, 512, "float16", block_m=128, block_n=128, block_k=128, stages=2)
    folder = with_test_library(tilewright.export(kernel, tmp_path / "bundle", "sm_80", libraries=False))
    gpu, library = fake_driver(devices=["sm_86"]), Library(folder, tmp_path)
    assert library.load() == GPU and "bytes of shared memory" in library.error and "sm_86" in library.error
    tensors = [zeros(gpu, 128, k, dtype=np.float16) for k in (512, 512, 128)]
    with pytest.raises(tilewright.TilewrightError, match="bytes of shared memory"):
        tilewright.load(folder).gemm(*tensors, None, None)


def test_a_kernel_that_cannot_be_lowered_for_any_alignment_refuses_such_calls(fake_driver, tmp_path, monkeypatch):
    def demanding(program, arch, facts, observe=None):
        if not facts.aligned:
            raise ProgramError("it insists on TMA")
        return lowerings(program, arch, facts, observe)

    monkeypatch.setattr("tilewright.passes.lowerings", demanding)
    with pytest.warns(TilewrightWarning, match="will refuse less well aligned arguments: it insists on TMA"):
        folder = tilewright.export({"picky": programs.doubled}, tmp_path / "bundle", "sm_90", libraries=False)
    gpu, library = fake_driver(), Library(with_test_library(folder), tmp_path)
    assert [library("picky", address, 8192, 5) for address in (4096, 4100)] == [0, ARGUMENT]
    with pytest.raises(tilewright.TilewrightError, match="16-byte boundaries") as caught:
        tilewright.load(folder).picky(zeros(gpu, 5, offset=1), zeros(gpu, 5))
    assert str(caught.value) == library.error and len(gpu.launches) == 1


def test_after_load_a_call_loads_nothing(fake_driver, library):
    gpu = fake_driver()
    assert library.load() == 0 and gpu.calls.count("cuModuleLoadData") == len(KERNELS)
    gpu.clear()
    assert library("doubled", 4096, 8192, 5, stream=77) == 0
    assert gpu.calls == ["cuCtxGetCurrent", "cuCtxGetId", "cuStreamIsCapturing", "cuLaunchKernelEx"]
    assert gpu.launches[0].stream == 77


def test_threads_on_devices_of_two_architectures(fake_driver, library):
    gpu = fake_driver(devices=["sm_80", "sm_90"])

    def work(number):
        with driver.Device(number % 2).current():
            statuses = {library("doubled", 4096, 8192, number + 1, stream=number) for _ in range(50)}
            return statuses, library("doubled", 4096, 8192, -number - 1), library.error

    with ThreadPoolExecutor(8) as pool:
        for number, (statuses, refused, error) in enumerate(pool.map(work, range(8))):
            assert (statuses, refused) == ({0}, ARGUMENT) and error.endswith(f"is {-number - 1}")
    assert len(gpu.launches) == 400 and gpu.calls.count("cuModuleLoadData") == 2
    for it in gpu.launches:
        assert (it.device, it.integer(2)) == (it.stream % 2, it.stream + 1)
        assert ("sm_80", "sm_90a")[it.device] in it.function


def test_a_device_that_was_reset_loads_again(fake_driver, library):
    gpu = fake_driver()
    assert library("doubled", 4096, 8192, 5) == 0
    driver.call("cuDevicePrimaryCtxReset_v2", 0)
    assert library("doubled", 4096, 8192, 5) == 0 and gpu.calls.count("cuModuleLoadData") == 2


@pytest.fixture(scope="module")
def hand_built(tmp_path_factory):
    """A plan with what no lowering gives at will: counters, further launch attributes and a host assertion."""
    size, counters = plans.size("n"), (plans.tensor("one", [1], "int32"), plans.tensor("two", [40], "int32"))
    data = plans.tensor("data", [size])
    program = Program("work", (data,), (plans.launch([size * 2], data, *counters),), counters=counters)
    steps = (found := planning.plan_of(program))["steps"]
    steps[0] |= {"cluster": [2, 1, 1], "programmatic": True}
    message = 'not "%s" \\ */ ??/ größer\n'
    steps.append({"kind": "require", "condition": ["lt", "bool", "index", "n0", 9], "message": message, "at": None})
    variants = {"sm_90": [{"aligned": [], "divisors": [0], "plan": found}]}
    held = {
        "name": "kernels",
        "mode": "driver",
        "choices": contents.choices_of(parse_architectures("sm_90")),
        "kernels": {"work": {"signature": planning.signature_of(program), "module": "only", "variants": variants}},
        "modules": {"only": {"variables": {}}},
    }
    arch, folder = architecture("sm_90"), tmp_path_factory.mktemp("hand")
    image = fatbin.Image(arch, find_compiler(arch).compile(plans.empty_functions(found), arch).cubin)
    exporting.bundle_recipe(held, {"only": fatbin.pack([image])}, folder, False).run()
    return with_test_library(folder), message


def test_every_launch_attribute_and_assertion_of_a_plan_reaches_c(fake_driver, hand_built, tmp_path):
    (folder, message), data = hand_built, zeros(gpu := fake_driver(), 4)
    library = Library(folder, tmp_path)
    (launch,) = launched(gpu, lambda: library("work", data, 4), data)
    assert launch.attributes == {4: (2, 1, 1), 6: (1, 0, 0)}
    assert [launch] == launched(gpu, lambda: tilewright.load(folder).work(data), data)
    gpu.clear()
    assert library("work", data, 9) == ARGUMENT and not gpu.launches
    assert library.error == f"work: assertion failed: {message}"


def test_counters_are_zero_and_shared_only_by_calls_that_cannot_overlap(fake_driver, hand_built, tmp_path):
    gpu, library = fake_driver(), Library(hand_built[0], tmp_path)

    def counters(stream):
        assert library("work", 4096, 4, stream=stream) == 0
        one, two = sorted({gpu.launches[-1].integer(at) for at in range(3)} - {4096})
        assert ctypes.string_at(one, 4) + ctypes.string_at(two, 160) == bytes(164)
        return range(one, two + 160)

    gpu.capture(5)
    found = [counters(5), counters(5)]
    gpu.capture(None)
    found += [counters(stream) for stream in (0, 5, 2)]
    for _ in range(3):
        with ThreadPoolExecutor(1) as pool:
            found.append(pool.submit(counters, 2).result())
    assert [counters(stream) for stream in (0, 5, 2)] == found[2:5]
    gpu.reuse_streams()
    found.append(counters(5))
    assert all(set(a).isdisjoint(b) for a, b in itertools.combinations(found, 2))


@pytest.mark.parametrize("compiler", ["gcc", "clang", "clang-14"])
def test_the_source_and_the_header_compile_cleanly(folder, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    hosts.run(compiler, *hosts.STRICT, "-O2", "-c", folder / "src/kernels.c", "-o", folder / "kernels.o")
    hosts.run(compiler, *hosts.STRICT, "-pedantic", "-fsyntax-only", "-x", "c++", folder / "include/kernels.h")
