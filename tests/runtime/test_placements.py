"""A call that recurs is launched from memory that was packed once. It must be the launch that packing would give."""

import random

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.runtime.test_launch import copy_rows
from tests.support.plans import HandBuilt, launch, tensor
from tilewright.diagnostics import ArgumentError
from tilewright.ir.program import Program
from tilewright.runtime import placements
from tilewright.runtime.launcher import Launcher


@pytest.mark.parametrize("kept", [5, placements.KEPT])
def test_calls_that_recur_in_any_order_keep_their_own_addresses_sizes_and_streams(cuda, monkeypatch, kept):
    monkeypatch.setattr(placements, "KEPT", kept)
    kernel, buffers, choose = copy_rows(), [cuda.zeros(4, 16) for _ in range(3)], random.Random(0)
    wanted = []
    for _ in range(200):
        rows, stream = choose.choice((2, 4)), choose.choice((0, 0x70))
        a, b = (cuda.place(buffer[:rows]) for buffer in choose.sample(buffers, 2))
        cuda.use_stream(stream)
        version = b._version
        kernel(a, b)
        assert b._version > version
        wanted.append((a.data_ptr(), b.data_ptr(), rows, rows, stream))
    assert [(*map(made.integer, range(3)), made.grid[1], made.stream) for made in cuda.gpu.launches] == wanted


def test_a_call_is_packed_once_for_each_address_of_its_output(cuda, monkeypatch):
    outputs, record, packed = [cuda.zeros(8) for _ in range(2)], Launcher.record, []
    a, b = tensor("a", (8,)), tensor("b", (8,))
    kernel, x = HandBuilt(Program("copy", (a, b), (launch((1,), a, writes=[b]),), outputs=(1,))), cuda.zeros(8)
    turns = iter(outputs * 5)
    monkeypatch.setattr(cuda.torch._C._dynamo.guards, "_empty_strided_cuda", lambda *_: next(turns))
    monkeypatch.setattr(Launcher, "record", lambda *arguments: packed.append(None) or record(*arguments))
    results = [kernel(x) for _ in range(11)]
    assert [made.integer(1) for made in cuda.gpu.launches] == [result.data_ptr() for result in results]
    assert len(packed) == 2


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda b: b[:3], "needs shape"),
        (lambda b: b.view(2, 32), "needs shape"),
        (lambda b: b.view(16, 4).T, "needs to be contiguous"),
        (lambda b: b.view(b.int().dtype), "needs dtype float32"),
    ],
)
def test_other_looks_at_addresses_that_have_recurred_are_checked(cuda, spoil, message):
    kernel, a, b = copy_rows(), cuda.zeros(4, 16), cuda.zeros(4, 16)
    for _ in range(5):
        kernel(a, b)
    with pytest.raises(ArgumentError, match=message):
        kernel(a, cuda.place(spoil(b)))
    assert len(cuda.gpu.launches) == 5


def test_a_call_that_recurs_is_not_measured_again(cuda, monkeypatch):
    kernel, a, b = copy_rows(), cuda.zeros(4, 16), cuda.zeros(4, 16)
    for _ in range(3):
        kernel(a, b)
    for name in ("numel", "shape"):
        monkeypatch.setattr(type(a), name, None)
    cuda.use_stream(0x70)
    kernel(a, b)
    assert (cuda.gpu.launches[-1].integer(2), cuda.gpu.launches[-1].stream) == (4, 0x70)


def test_an_eager_function_that_has_met_one_shape_still_tells_others_from_it(cuda):
    @tilewright.jit
    def double(x):
        n = T.const("n")
        x: T.Tensor[[n], T.float32]
        y = T.empty((n,), T.float32)
        with T.Kernel(n // 32, threads=32) as block:
            for i in T.Parallel(32):
                y[block * 32 + i] = 2 * x[block * 32 + i]
        return y

    x, lengths = cuda.zeros(64), [64] * 4 + [32, 64, 32]
    for number, length in enumerate(lengths):
        assert double(cuda.place(x[:length])).shape == (length,)
        if number == 2:
            assert (double(np.ones(64, "float32")) == 2).all()
            with pytest.raises(ArgumentError, match="needs 1 dimension"):
                double(cuda.zeros(64, 1))
    assert [made.grid[0] for made in cuda.gpu.launches] == [length // 32 for length in lengths]
