"""What only a real GPU can show of the runtime: that work is ordered, captured and shared as promised."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tilewright
import tilewright.language as T
from tests.support import workloads
from tests.support.small_kernels import scale_program, shifted
from tilewright.diagnostics import ArgumentError

torch = pytest.importorskip("torch")

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(60, method="thread")]

DELAY_CYCLES = 20_000_000


@pytest.fixture(params=workloads.NAMES)
def work(request):
    return workloads.workload(request.param)


@pytest.fixture(params=["checked", "bound"])
def prepare(request):
    """Turns a kernel and its arguments into a function of none."""
    if request.param == "bound":
        return lambda kernel, arguments: kernel.bind(*arguments)
    return lambda kernel, arguments: lambda: kernel(*arguments)


def test_wrong_arguments_are_refused_and_nothing_is_written():
    kernel, dst = tilewright.compile(scale_program(T.dynamic("n"))), torch.zeros(64, device="cuda")
    src = torch.ones_like(dst)
    for _ in range(2):  # before and after the fast path exists
        for wrong, message in [
            (src.half(), "src needs dtype float32, but got float16"),
            (src.view(8, 8), "src needs 1 dimensions"),
            (src[:63], "dst needs shape"),
            (src.repeat(2)[::2], "src needs to be contiguous"),
            (src.cpu(), "src is on the cpu and dst is on cuda:0"),
            (None, "src needs a tensor"),
        ]:
            with pytest.raises(ArgumentError, match=rf"small_kernels.py:\d+: scale: .*{message}"):
                kernel(wrong, dst)
        assert not dst.any()
        kernel(src, torch.empty_like(src))


def test_outputs_of_every_size_and_alignment_through_the_fast_path():
    kernel, shift = tilewright.compile(scale_program(T.dynamic("n")), out_idx=[1]), tilewright.jit(shifted)
    whole = torch.randn(1001, device="cuda")
    for x in (whole[:1000], whole[1:], whole[:0], whole[:1], whole[:1000]):
        for _ in range(3):
            assert torch.equal(kernel(x), x * 2) and torch.equal(shift(x, 0.5), x + 0.5)
    bound = kernel.bind(whole)
    whole.fill_(3)
    assert bound() is bound() and (bound() == 6).all()


def test_a_call_runs_on_the_current_stream(work, prepare):
    arguments, side = work.arguments(), torch.cuda.Stream()
    call = prepare(work.kernel, arguments)
    call()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(DELAY_CYCLES)  # on any other stream, the kernel would run before its inputs are there
        work.refill(arguments)
        call()
        work.check(arguments)


def test_a_graph_replays_on_new_inputs(work, prepare):
    arguments, graph = work.arguments(), torch.cuda.CUDAGraph()
    call = prepare(work.kernel, arguments)
    with torch.cuda.graph(graph):  # for most of these kernels, the very first call
        call()
        call()
    assert arguments[work.output].isnan().all()
    for _ in range(3):
        work.refill(arguments)
        graph.replay()
        work.check(arguments)


def test_a_graph_owns_the_outputs_that_its_calls_allocate():
    shift, x, graph = tilewright.jit(shifted), torch.zeros(1000, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = shift(shift(shift(x, 1.0), 2.0), 3.0)
    for value in (1, 2):
        x.fill_(value)
        graph.replay()
        assert (y == value + 6).all()


@pytest.mark.parametrize("graphed", [False, True], ids=["direct", "graphs"])
def test_calls_on_two_streams_at_once(work, prepare, graphed):
    lanes = [(torch.cuda.Stream(), work.arguments()) for _ in range(2)]
    calls = [prepare(work.kernel, arguments) for _, arguments in lanes]
    for number, call in enumerate(calls * graphed):  # PyTorch captures both on one stream of its own
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            call()
        calls[number] = graph.replay
    faults = [torch.zeros((), dtype=torch.int64, device="cuda") for _ in lanes]
    torch.cuda.synchronize()
    for stream, _ in lanes:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(DELAY_CYCLES)  # so that both queues fill before either runs
    for _ in range(20):
        for (stream, arguments), call, count in zip(lanes, calls, faults):
            with torch.cuda.stream(stream):
                arguments[work.output].fill_(torch.nan)
                call()
                count += arguments[work.output].isnan().sum()
    torch.cuda.synchronize()
    assert [int(count) for count in faults] == [0, 0]
    for _, arguments in lanes:
        work.check(arguments)


def test_many_threads_share_one_kernel(work, prepare):
    everyone = [work.arguments() for _ in range(8)]
    torch.cuda.synchronize()
    together = threading.Barrier(len(everyone))

    def run(arguments):
        together.wait()
        call = prepare(work.kernel, arguments)
        call()  # this thread has not used CUDA before
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(20):
                arguments[work.output].fill_(torch.nan)
                call()
            work.check(arguments)

    with ThreadPoolExecutor(len(everyone)) as pool:
        list(pool.map(run, everyone))


def test_a_cooperative_grid_may_fill_the_gpu_and_no_more():
    work = workloads.workload("cooperative")
    most = work.kernel.max_resident_blocks()
    assert most >= torch.cuda.get_device_properties(0).multi_processor_count
    fits, too_many = (torch.randint(100, (3, blocks, 128), device="cuda").float() for blocks in (most, most + 1))
    for _ in range(2):
        for attempt in (work.kernel, work.kernel.bind):
            with pytest.raises(ArgumentError, match=f"all {most + 1} blocks must be resident.*at most {most}"):
                attempt(*too_many)
        work.kernel(*fits)
        work.check(fits)


@pytest.mark.timeout(120, method="thread")
def test_every_kind_of_launch_under_torch_compile_with_graphs():
    works = [workloads.workload(name) for name in workloads.NAMES]
    everyone = [work.arguments() for work in works]
    kernels = [work.kernel for work in works]

    @torch.compile(fullgraph=True)
    def model(everyone):
        for kernel, arguments in zip(kernels, everyone):
            kernel(*arguments)

    model(everyone)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(everyone)
    for work, arguments in zip(works, everyone):
        work.check(arguments)
        work.refill(arguments)
    graph.replay()
    for work, arguments in zip(works, everyone):
        work.check(arguments)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_tensors_that_only_resemble_an_earlier_call_are_refused():
    kernel, x = tilewright.compile(scale_program(64), out_idx=1), torch.ones(64, device="cuda")
    want = kernel(x)
    for alike in (x.clone(), torch.nn.Parameter(x), x.clone().requires_grad_()):
        assert torch.equal(kernel(alike), want)
    assert kernel(x.cpu()).is_cpu
    for other in (x.int(), x[:32], x.repeat(2)[::2], x.to_sparse(), torch.nested.nested_tensor([x, x[:3]])):
        with pytest.raises(ArgumentError):
            kernel(other)
