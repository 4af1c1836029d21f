"""Calls that recur are replayed. They must give what the ops' own code gives, and run none of it."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from tests.support.against_torch import random
from tilewright import ops
from tilewright.diagnostics import ArgumentError
from tilewright.kernel import replay
from tilewright.ops import _settings, _tiles

HALF = torch.float16


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(replay, "CALLS_BEFORE_RECORDING", 0)
    if request.param == "cuda":
        return "cuda"
    request.getfixturevalue("interpreting_gpu")
    return "cpu"


class Inputs:
    """`leaves` are those that get gradients."""

    def __init__(self, device, seed, has_gradients):
        self.device, self.seed, self.has_gradients, self.leaves = device, seed, has_gradients, []

    def __call__(self, *shape, dtype=HALF):
        self.leaves.append(random(self.device, dtype, *shape, seed=self.seed + len(self.leaves)))
        return self.leaves[-1].requires_grad_(self.has_gradients)

    def below(self, limit, *shape):
        generator = torch.Generator().manual_seed(self.seed)
        return torch.randint(limit, shape, generator=generator, dtype=torch.int32).to(self.device)

    def starts(self, last):
        return torch.tensor([0, 1 + self.seed // 10, last], dtype=torch.int32, device=self.device)


def fp8_product(make):
    (a, a_scales), (b, b_scales) = ops.quantize_fp8(make(2, 3, 128)), ops.quantize_fp8(make(16, 128), (128, 128))
    return ops.matmul(a, b.T, a_scales=a_scales, b_scales=b_scales.T)


WITH_GRADIENTS = {
    "linear": lambda make: ops.matmul(make(2, 5, 16), make(8, 16).T, make(8), activation="gelu_tanh"),
    "scaled product": lambda make: ops.matmul(make(16, 8).T, make(16, 16)[:, 8:], scale=0.5, out_dtype="float32"),
    "square": lambda make: ops.matmul(x := make(16, 16), x),
    "layer_norm": lambda make: ops.layer_norm(make(2, 3, 32), make(32), make(32)),
    "rms_norm": lambda make: ops.rms_norm(make(32, 3).T, eps=0.1),
    "softmax": lambda make: ops.softmax(make(2, 8, 3), 1),
    "loss": lambda make: ops.cross_entropy(make(5, 24), make.below(24, 5), ignore_index=3),
    "attention": lambda make: ops.attention(*make(1, 9, 3, 2, 16).permute(2, 0, 3, 1, 4), causal=True),
    "varlen": lambda make: ops.attention_varlen(*(make(9, 1, 16) for _ in "qkv"), make.starts(9), longest=9),
    "gather": lambda make: ops.gather_elements(make(4, 8), make.below(8, 4, 1), 1),
}
WITHOUT = {
    "decode": lambda make: ops.attention_decode(make(2, 2, 16), *make(2, 2, 1, 24, 16), make.below(24, 2) + 1),
    "grouped": lambda make: ops.grouped_matmul(make(9, 16), make(2, 16, 8), make.starts(9)[1:]),
    "scatter": lambda make: ops.scatter_elements(make(4, 8), make.below(8, 4, 1), 2.0, 1),
    "fp8": fp8_product,
}


def results(case, device, seed, has_gradients):
    out = case(make := Inputs(device, seed, has_gradients))
    d_out = random(device, out.dtype, *out.shape, seed=seed)
    return [out, *(torch.autograd.grad(out, make.leaves, d_out) if has_gradients else ())]


@pytest.mark.parametrize(
    ("name", "has_gradients"),
    [*((name, True) for name in WITH_GRADIENTS), *((name, False) for name in WITH_GRADIENTS | WITHOUT)],
)
def test_a_replay_with_other_values_gives_what_the_op_does(device, monkeypatch, name, has_gradients):
    run = partial(results, (WITH_GRADIENTS | WITHOUT)[name], device, has_gradients=has_gradients)
    with mock.patch.object(replay, "CALLS_BEFORE_RECORDING", 100):
        want = run(10)
    replay.forget()
    run(20)
    for module in ("products", "rows", "attending", "indexing", "quantized"):
        monkeypatch.delattr(f"tilewright.ops._launch.{module}.kernel_of")
    torch.testing.assert_close(run(10), want, check_stride=True)


def test_a_change_of_tf32_or_of_autocast_is_followed(device, monkeypatch):
    a, b = (random(device, torch.float32, 16, 16, seed=seed) for seed in (0, 1))
    monkeypatch.setattr(_tiles, "matmul", spy := mock.Mock(wraps=_tiles.matmul))
    monkeypatch.setattr(_settings, "_allows_tf32", switch := mock.Mock())
    for is_allowed in (False, False, False, True):
        switch.return_value = is_allowed
        ops.matmul(a, b)
        assert spy.call_args.args[-1] is is_allowed
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for _ in range(3):
        with torch.autocast("cuda", HALF):
            assert ops.matmul(a, b).dtype == HALF
    assert ops.matmul(a, b).dtype == torch.float32


def test_a_saved_tensor_that_changes_after_a_replay_is_noticed(device):
    x, weight = random(device, HALF, 4, 32).requires_grad_(), random(device, HALF, 32)
    out = [ops.rms_norm(x, weight) for _ in range(3)][-1]
    weight.neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_starts_that_the_host_reads_are_checked_at_every_call(device):
    q, starts = random(device, HALF, 9, 1, 16), torch.tensor([0, 4, 9], dtype=torch.int32, device=device)
    for _ in range(3):
        ops.attention_varlen(q, q, q, starts)
    with pytest.raises(ArgumentError, match="must rise from 0 to 9"):
        ops.attention_varlen(q, q, q, starts + 1)


@pytest.mark.gpu
def test_a_graph_is_compiled_as_before_from_ops_that_have_been_replayed(monkeypatch):
    monkeypatch.setattr(replay, "CALLS_BEFORE_RECORDING", 0)
    x, weight = random("cuda", HALF, 2, 4, 32), random("cuda", HALF, 32, 8)
    want = [ops.matmul(x, weight) for _ in range(3)][-1]
    compiled = torch.compile(ops.matmul, fullgraph=True, backend="aot_eager")
    assert all(torch.equal(compiled(x, weight), want) for _ in range(3))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["linear", "layer_norm", "attention"])
def test_replays_and_recordings_are_captured_in_a_cuda_graph(name, monkeypatch):
    monkeypatch.setattr(replay, "CALLS_BEFORE_RECORDING", 1)
    WITH_GRADIENTS[name](make := Inputs("cuda", 0, False))

    def run():
        leaves = iter(make.leaves)
        return WITH_GRADIENTS[name](lambda *_: next(leaves))

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = [run() for _ in range(3)]
    make.leaves[0].mul_(-2)
    graph.replay()
    replay.forget()
    torch.testing.assert_close(captured, [run()] * 3)


def test_a_replay_makes_the_launches_that_the_op_does(all_on_gpu, monkeypatch):
    """With tensor maps and scratch memory. Only the inputs' addresses are the same in each step."""
    monkeypatch.setattr(replay, "CALLS_BEFORE_RECORDING", 2)
    inputs = [random("cpu", HALF, *shape).requires_grad_() for shape in ((2, 64, 64), (64,), (64, 64))]
    given = [tensor.data_ptr() for tensor in inputs]

    def described(made, at):
        if len(made.parameters[at]) == 128:
            return replace(tiles := made.tensor_map(at), address=described_address(tiles.address))
        return described_address(made.integer(at)) if len(made.parameters[at]) == 8 else made.parameters[at]

    def described_address(value):
        return value if value < 1 << 20 or value in given else "allocated"

    def step():
        all_on_gpu.clear()
        out = ops.matmul(ops.rms_norm(*inputs[:2]), inputs[2])
        torch.autograd.grad(out, inputs, out)
        return [
            (made.function, made.grid, made.shared_bytes, [described(made, at) for at in range(len(made.parameters))])
            for made in all_on_gpu.launches
        ]

    first, *_ = (step() for _ in range(5))
    for module in ("products", "rows"):
        monkeypatch.delattr(f"tilewright.ops._launch.{module}.kernel_of")
    assert step() == first and len(first) >= 5


def test_a_tangent_is_refused_and_not_dropped(device):
    forward, x = torch.autograd.forward_ad, random(device, HALF, 4, 64)
    for _ in range(4):
        want = ops.softmax(x)
    with forward.dual_level():
        assert torch.equal(ops.softmax(x), want)
        with pytest.raises(ArgumentError, match="no forward-mode derivative"):
            ops.softmax(forward.make_dual(x, torch.ones_like(x)))
