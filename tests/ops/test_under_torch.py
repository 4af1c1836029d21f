"""The ops as PyTorch's compiler and its operator checks see them."""

import re
import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support.against_torch import random
from tests.support.modes import AS_WRITTEN, ON_GPU, modes
from tilewright import ops
from tilewright.ops._operators import OPERATORS
from tilewright.runtime import torch_names

plain_modes = modes(AS_WRITTEN, ON_GPU[0])


def block(x, gain, weight, order):
    qkv = ops.matmul(ops.layer_norm(x, gain), weight.T, activation="silu", scale=0.2)
    q, k, v = qkv.view(1, -1, 3, 2, 16).permute(2, 0, 3, 1, 4)
    mixed = ops.attention(q, k, v, causal=True).transpose(1, 2).reshape(x.shape)
    return ops.softmax(ops.gather_elements(ops.rms_norm(mixed), order, -1))


@plain_modes
def test_a_compiled_training_step_matches_the_eager_one(device):
    order, results = torch.randperm(32, device=device).expand(1, 10, 32), []
    for function in (block, torch.compile(block, fullgraph=True, backend="aot_eager")):
        inputs = [random(device, torch.float16, *shape).requires_grad_() for shape in ((1, 10, 32), (32,), (96, 32))]
        out = function(*inputs, order)
        results.append([out, *torch.autograd.grad(out, inputs, random(device, torch.float16, *out.shape))])
    torch.testing.assert_close(*results, atol=2e-3, rtol=2e-3)  # the compiler may round the activation otherwise


def test_one_compiled_graph_serves_every_length():
    gain, weight = (random("cpu", torch.float16, *shape) for shape in ((32,), (96, 32)))
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=(counter := CompileCounter()))
    for length in (5, 7):
        arguments = random("cpu", torch.float16, 1, length, 32), gain, weight, torch.randint(32, (1, length, 32))
        assert torch.equal(compiled(*arguments), block(*arguments))
    assert counter.frame_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_training_step_replays_from_a_graph(compiled):
    order = torch.randperm(32, device="cuda").expand(1, 10, 32)
    inputs = [random("cuda", torch.float16, *shape).requires_grad_() for shape in ((1, 10, 32), (32,), (96, 32))]
    d_out, function = (
        random("cuda", torch.float16, 1, 10, 32),
        torch.compile(block, fullgraph=True) if compiled else block,
    )

    def step(function):
        return torch.autograd.grad(function(*inputs, order), inputs, d_out)

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # autograd must not have met the default stream before a capture
        step(function)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step(function)
    inputs[0].data.neg_()
    graph.replay()
    torch.testing.assert_close(replayed, step(block), atol=1e-2, rtol=1e-2)


@plain_modes
@pytest.mark.parametrize("name", ["matmul", "attention", "attention_decode", "norm", "scatter", "scatter_in_place"])
def test_opcheck(device, name):
    def tensor(*shape, grad=True):
        return random(device, torch.float16, *shape).requires_grad_(grad)

    indices, heads = torch.tensor([1, 0], device=device), (1, 5, 2, 16)
    cache = tensor(*heads, grad=False)
    arguments = {
        "matmul": (tensor(5, 16), tensor(16, 8), tensor(8), None, None, "float16"),
        "attention": (*(tensor(*heads) for _ in "qkv"), None, None, True, "bshd", True, None, None, None, None),
        "attention_decode": (tensor(1, 1, 5, 16, grad=False), cache, cache, *[None] * 5, 1.0, 1.0),
        "norm": (tensor(5, 16), tensor(16), None, 1e-5, True),
    }.get(name, (tensor(3, grad=False), indices, None, 2.0, 0, "add"))
    assert set(torch.library.opcheck(OPERATORS[name], arguments).values()) == {"SUCCESS"}


def serving_inputs(device, tokens):
    shapes = (tokens, 128), (16, 128), (1, 16), (2, 16, 32), (3, 1, 16, 16)
    counts = [tokens // 2, tokens], [[2, 0]] * tokens, range(tokens)
    return (
        *(random(device, torch.bfloat16, *shape) for shape in shapes),
        ops.pack_int4(torch.arange(128 * 16, device=device).view(128, 16) % 13),
        *(torch.tensor(values, dtype=torch.int32, device=device) for values in counts),
    )


def serve(x, weight, scales, experts, cache, packed, offsets, table, rows):
    (a, a_scales), (b, b_scales) = ops.quantize_fp8(x), ops.quantize_fp8(weight, (128, 128))
    x = ops.matmul(a, b.T, a_scales=a_scales, b_scales=b_scales.T) + ops.matmul(x, packed, b_scales=scales)
    q = ops.attention_decode(x[:, None], cache, cache, rows + 14, page_table=table, scale=0.01)[:, 0]
    logits = ops.grouped_matmul(q, experts, offsets, gather=rows // 2, scatter=rows.flip(0))
    return logits, ops.cross_entropy(logits, rows)


@plain_modes
def test_one_compiled_serving_step_takes_every_count_of_tokens(device):
    compiled = torch.compile(serve, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((5, "default"), (8, "fail_on_recompile")):
        inputs = serving_inputs(device, tokens)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*inputs), serve(*inputs), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_serving_step_replays_from_a_graph_with_other_routes(compiled):
    inputs, function = serving_inputs("cuda", 7), torch.compile(serve, fullgraph=True) if compiled else serve
    function(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = function(*inputs)
    for indices in inputs[-3:-1]:
        indices //= 2
    inputs[0].neg_()
    graph.replay()
    torch.testing.assert_close(replayed, serve(*inputs))


@plain_modes
def test_compiled_experts_and_their_loss_give_the_eager_gradients(device):
    rows, offsets = torch.arange(6, device=device), torch.tensor([2, 6], dtype=torch.int32, device=device)

    def loss(x, experts):
        return ops.cross_entropy(ops.grouped_matmul(x, experts.mT, offsets, gather=rows % 3), rows, label_smoothing=0.1)

    inputs = [random(device, torch.bfloat16, *shape).requires_grad_() for shape in ((3, 16), (2, 8, 16))]
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(function(*inputs), inputs) for function in (loss, compiled)))


def test_a_tracer_that_runs_real_tensors_records_the_op():
    graph = make_fx(lambda x: ops.softmax(x))(torch.zeros(1, 2))
    torch.testing.assert_close(graph(torch.tensor([[0.0, 100.0]])), torch.tensor([[0.0, 1.0]]))


def test_a_second_derivative_is_refused_and_not_zero():
    x = torch.arange(4.0, requires_grad=True)
    (slope,) = torch.autograd.grad(ops.softmax(x)[0], x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        slope[0].backward()


def test_numpy_users_do_not_import_torch():
    script = (
        "import sys, numpy; from tilewright import ops; print(ops.softmax(numpy.ones(2, 'f')), 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout == "[0.5 0.5] False\n"


def test_the_tracer_is_kept_out_of_the_table_of_modules():
    """It would walk through the table, and fail if another thread imported meanwhile."""
    explained = torch._dynamo.explain(lambda x: ops.layer_norm(ops.matmul(x, x, scale=2.0)))(torch.eye(8))
    assert explained.graph_count == 1 and explained.out_guards
    assert not [guard.name for guard in explained.out_guards if re.search(r"sys('\])?\.modules", guard.name)]


def test_writes_are_noted_where_pytorch_takes_one_tensor_at_a_time(monkeypatch):
    """As in PyTorch 2.4."""
    together = torch._C._increment_version

    def alone(tensor):
        if not isinstance(tensor, torch.Tensor):
            raise RuntimeError("increment_version expect a Tensor as input")
        together((tensor,))

    monkeypatch.setattr(torch._C, "_increment_version", alone)
    monkeypatch.setattr(torch.autograd.graph, "increment_version", alone)
    torch_names.note_writes(torch)(tensors := (torch.ones(1), torch.ones(1)))
    assert [tensor._version for tensor in tensors] == [1, 1]
