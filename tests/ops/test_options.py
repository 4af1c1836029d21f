"""What every op does with an option or an array that is of another kind than expected."""

import numpy as np
import pytest
import torch

from tests.support.against_torch import random
from tilewright import TilewrightError, ops

X, Q = random("cpu", torch.float32, 3, 8), random("cpu", torch.float16, 1, 2, 5, 16)
ROWS, STARTS, AT = Q[0].transpose(0, 1), torch.tensor([0, 2, 5], dtype=torch.int32), torch.tensor([[0, 1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.softmax(X, None), "`axis` must be a number, but is None"),
        (lambda: ops.gather_elements(X, AT, 0.5), "`axis` must be a whole number"),
        (lambda: ops.rms_norm(X, eps=None), "`eps` must be a number"),
        (lambda: ops.layer_norm(X, eps=-1), "`eps` must be at or above zero"),
        (lambda: ops.matmul(X, X.T, scale=[2]), "`scale` must be a number, but is a list"),
        (lambda: ops.attention(Q, Q, Q, causal=True, window=(2, 0)), "`window` must be a number, but is a tuple"),
        (lambda: ops.attention(Q, Q, Q, causal=True, window=2.5), "`window` must be a whole number"),
        (lambda: ops.attention(Q, Q, Q, causal=torch.ones(5, 5)), "`causal` must be True or False"),
        (lambda: ops.attention(Q, Q, Q, softcap=float("inf")), "`softcap` must be above zero and finite"),
        (lambda: ops.attention(Q, Q, Q, scale=torch.ones((), requires_grad=True)), "`scale` has no gradient"),
        (lambda: ops.attention_varlen(ROWS, ROWS, ROWS, STARTS, longest="3"), "`longest` must be a number"),
        (lambda: ops.softmax(X.to_sparse()), "must be dense"),
        (lambda: ops.rms_norm(X.numpy(), X[0].clone().requires_grad_()), "`weight` is an array of torch"),
        (lambda: ops.matmul(X, X.numpy().T), "`b` is an array of numpy"),
        (lambda: ops.scatter_elements(X[0].expand(3, 8), AT, 1, in_place=True), "share memory"),
        (lambda: ops.scatter_elements(np.broadcast_to(1.0, (3, 8)), AT.numpy(), 1, in_place=True), "read-only"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(TilewrightError, match=message):
        call()


@pytest.mark.parametrize("kind", [np.float32, np.array, torch.tensor])
def test_a_number_may_come_as_a_scalar_of_a_library(kind):
    want = ops.attention(Q, Q, Q, causal=True, window=2, scale=0.5)
    assert torch.equal(ops.attention(Q, Q, Q, causal=kind(True), window=kind(2), scale=kind(0.5)), want)


@pytest.mark.parametrize("numbers", [(2, 3, 4), (2.5, 3.5, 4.5)])
def test_a_compiled_scatter_takes_a_number_that_changes(numbers):
    data = torch.zeros(3, dtype=torch.tensor(numbers).dtype)
    compiled = torch.compile(lambda number: ops.scatter_elements(data, AT[0], number), fullgraph=True, backend="eager")
    assert [compiled(number).tolist() for number in numbers] == [[number, number, 0] for number in numbers]


@pytest.mark.parametrize("library", [torch.from_numpy, np.asarray])
def test_a_scatter_in_place_reads_its_arguments_as_they_were(library):
    data, order = library(np.arange(5000)), library(np.arange(4999, -1, -1))
    assert ops.scatter_elements(data, order, data, in_place=True).tolist() == order.tolist()
    assert ops.scatter_elements(data, data, order, in_place=True).tolist() == list(range(5000))


@pytest.mark.filterwarnings("error")
def test_attention_over_no_sequences():
    rows = ROWS[:0].clone().requires_grad_()
    ops.attention_varlen(rows, rows, rows, STARTS[:1]).sum().backward()
    assert rows.grad.shape == rows.shape
