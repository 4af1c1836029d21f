from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support.against_torch import compare, random
from tests.support.modes import AS_WRITTEN, ON_GPU, SIMULATED, every_mode, modes
from tilewright import TilewrightError, ops

plain_modes = modes(AS_WRITTEN, ON_GPU[0])


def rms_norm(x, *weight):
    return functional.rms_norm(x, x.shape[-1:], *weight, eps=1e-6)


def layer_norm(x, *affine, eps=1e-5):
    return functional.layer_norm(x, x.shape[-1:], *affine, eps=eps)


@every_mode
@pytest.mark.parametrize(
    ("op", "reference", "vectors"),
    [(ops.rms_norm, rms_norm, 1), (ops.layer_norm, layer_norm, 2), (ops.softmax, partial(torch.softmax, dim=-1), 0)],
    ids=["rms_norm", "layer_norm", "softmax"],
)
def test_result_and_gradients(device, op, reference, vectors):
    affine = [random(device, torch.float32, 200, seed=seed) for seed in range(vectors)]
    compare(op, reference, random(device, torch.bfloat16, 3, 7, 200), *affine)


@plain_modes
@pytest.mark.parametrize("shape", [(70, 1031), (2, 8192), (0, 16), (3, 0)])
def test_norms_of_other_shapes(device, shape):
    x, weight = random(device, torch.float32, *shape), random(device, torch.float32, shape[1])
    compare(ops.rms_norm, rms_norm, x)
    compare(ops.layer_norm, layer_norm, x, weight)


@plain_modes
def test_layer_norm_of_rows_far_from_zero_without_eps(device):
    x, weight = random(device, torch.float32, 3, 96) + 1000, random(device, torch.float32, 96)
    compare(partial(ops.layer_norm, eps=0), partial(layer_norm, eps=0), x, weight, tolerance=1e-3)


@plain_modes
@pytest.mark.parametrize("cols", [50257, 70001, 470001], ids=["in shared memory", "in a cluster", "read twice"])
def test_softmax_of_long_rows_that_begin_masked(device, cols):
    x = random(device, torch.float32, 2, cols) * 3 - 500
    x[0, :20000] = -torch.inf
    compare(ops.softmax, partial(torch.softmax, dim=-1), x, tolerance=1e-4)


@plain_modes
@pytest.mark.parametrize("cols", [2051, 33001, 120001], ids=["short", "in shared memory", "in a cluster"])
def test_softmax_of_long_rows_that_start_off_16_bytes(device, cols):
    compare(ops.softmax, partial(torch.softmax, dim=-1), random(device, torch.bfloat16, 3, cols), tolerance=2e-2)


@modes(SIMULATED[1])
def test_the_blocks_of_a_row_do_not_race(device):
    compare(ops.softmax, partial(torch.softmax, dim=-1), random(device, torch.float32, 2, 60001), tolerance=1e-4)


@every_mode
@pytest.mark.parametrize("cols", [4099, 16387, 20480])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_staged_row_sees_nothing_of_its_neighbours(device, dtype, cols):
    x, weight, bias = (random(device, dtype, *shape, seed=len(shape)) for shape in ((5, cols), (cols,), (cols,)))
    x += 30
    x[1::2] = torch.nan
    softmax = partial(torch.softmax, dim=-1)
    for op, reference, affine in (
        (ops.rms_norm, rms_norm, [weight]),
        (ops.layer_norm, layer_norm, [weight, bias]),
        (ops.softmax, softmax, []),
    ):
        want = reference(*(tensor.double() for tensor in (x, *affine))).to(dtype)
        torch.testing.assert_close(op(x, *affine), want, equal_nan=True, rtol=2e-3, atol=1e-4 if affine else 1e-7)


@every_mode
@pytest.mark.parametrize("cols", [769, 1030, 2052, 2055])
@pytest.mark.parametrize("has_affine", [True, False])
def test_norms_of_rows_that_start_at_every_offset(device, cols, has_affine):
    x, weight, bias = (random(device, torch.float16, *s, seed=n) for n, s in enumerate(((9, cols), (cols,), (cols,))))
    weight, bias = (weight, bias) if has_affine else (None, None)
    wide = [None if tensor is None else tensor.double() for tensor in (weight, bias)]
    for op, count in (("layer_norm", 2), ("rms_norm", 1)):
        want = getattr(torch.nn.functional, op)(x.double(), (cols,), *wide[:count], eps=1e-5)
        got = getattr(ops, op)(x, *(weight, bias)[:count], eps=1e-5)
        torch.testing.assert_close(got, want.half(), rtol=2e-3, atol=1e-4)


@every_mode
def test_a_row_as_long_as_a_vocabulary_sees_nothing_of_its_neighbours(device):
    x = random(device, torch.bfloat16, 3, 120001) * 3
    x[0], x[2] = torch.nan, -torch.inf
    torch.testing.assert_close(ops.softmax(x), x.double().softmax(-1).to(x.dtype), equal_nan=True, rtol=1e-2, atol=0)


def test_softmax_along_another_axis_of_a_numpy_array():
    x = np.random.default_rng(0).standard_normal((4, 9, 5), np.float32)
    np.testing.assert_allclose(ops.softmax(x, 1), np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.softmax(torch.ones(2, 3), 2), "no axis 2"),
        (lambda: ops.softmax(torch.ones(2, dtype=torch.int32)), "but is int32"),
        (lambda: ops.rms_norm(torch.ones(2, 3), torch.ones(2)), r"`weight` must have the shape \(3\)"),
        (lambda: ops.layer_norm(torch.ones(1, 40000)), "up to 32768"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(TilewrightError, match=message):
        call()
