"""Products with fp8 block scales and with 4-bit weights."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support.against_torch import assert_near, random
from tests.support.modes import AS_WRITTEN, ON_GPU, SIMULATED, every_mode, modes
from tilewright import TilewrightError, ops
from tilewright.ops import _product_tiles, _tiles
from tilewright.ops.programs import fp8_gemm

plain_modes = modes(AS_WRITTEN, ON_GPU[0])
FP8 = torch.float8_e4m3fn


def spread(scales, shape, block):
    """One for each element."""
    for axis, side in zip((-2, -1), block):
        scales = scales.repeat_interleave(side, axis).narrow(axis, 0, shape[axis])
    return scales


def block_scaled(device, block, *shape):
    """Values, scales that differ widely, and what they stand for."""
    values = random("cpu", FP8, *shape)
    scales = random("cpu", torch.float32, *shape[:-2], *(-(-n // side) for n, side in zip(shape[-2:], block))).exp()
    return values.to(device), scales.to(device), values.double() * spread(scales, shape, block)


def check_fp8(device, m, n, k, **options):
    (a, a_scales, left), (w, w_scales, right) = (
        block_scaled(device, (1, 128), m, k),
        block_scaled(device, (128, 128), n, k),
    )
    got = ops.matmul(a, w.T, a_scales=a_scales, b_scales=w_scales.T, **options)
    assert_near(got, left @ right.T, 4e-3)


def weights(device, dtype, k, n, groups, has_zeros=True):
    """The arguments for 4-bit weights, and what they stand for."""
    generator = torch.Generator().manual_seed(0)
    codes, zeros = (torch.randint(16, (rows, n), generator=generator, dtype=torch.uint8) for rows in (k, groups))
    scales = (random("cpu", torch.float32, groups, n).exp() / 16).to(dtype)
    centred = codes.double() - (spread(zeros, (k, n), (k // groups, 1)) if has_zeros else 8)
    options = {"b_scales": scales.to(device), "b_zeros": zeros.to(device, dtype) if has_zeros else None}
    return ops.pack_int4(codes.to(device)), options, centred * spread(scales, (k, n), (k // groups, 1))


def check_int4(device, dtype, m, n, k, groups, has_zeros=True):
    a, (packed, options, dense) = random(device, dtype, m, k), weights(device, dtype, k, n, groups, has_zeros)
    got = ops.matmul(a, packed, **options)
    assert_near(got, a.cpu().double() @ dense, 6e-3 if dtype == torch.bfloat16 else 1e-3)
    return got


def force(monkeypatch, name, **tiles):
    chosen = getattr(_product_tiles, name)
    monkeypatch.setattr(_product_tiles, name, lambda *arguments: chosen(*arguments) | tiles)


@every_mode
@pytest.mark.parametrize(("block", "shape"), [((1, 128), (2, 19, 200)), ((128, 128), (2, 130, 200))])
def test_quantize_fp8(device, block, shape):
    x = random("cpu", torch.bfloat16, *shape) * random("cpu", torch.bfloat16, *shape[:2], 1).exp()
    x[0, :, :128] = 0
    values, scales = ops.quantize_fp8(x.to(device), block)
    peaks = functional.max_pool2d(x.float().abs(), block, ceil_mode=True).clamp(min=1e-4)
    want = (x * spread(torch.tensor(448.0) / peaks, shape, block)).to(FP8)
    assert torch.equal(scales.cpu(), peaks / 448) and torch.equal(values.cpu().float(), want.float())


@every_mode
def test_fp8_with_ragged_blocks(device):
    check_fp8(device, 30, 136, 272)


@modes(SIMULATED[1], ON_GPU[0])
@pytest.mark.parametrize(("rows", "cols", "splits"), [(256, 128, 1), (128, 192, 1), (64, 16, 2)])
def test_fp8_in_passes_across_blocks_and_in_splits(device, rows, cols, splits, monkeypatch):
    force(monkeypatch, "fp8_matmul", block_m=rows, block_n=cols, splits=splits, stages=3, threads=2 * min(rows, 128))
    monkeypatch.setattr(_tiles, "EXACT_SIZES", 0)
    check_fp8(device, rows - 3, cols + 136, 384)


@modes(SIMULATED[1], ON_GPU[0])
@pytest.mark.parametrize(("steps", "splits"), [(4, 1), (7, 2)])
def test_fp8_deeper_than_the_scales_that_are_held(device, steps, splits, monkeypatch):
    force(monkeypatch, "fp8_matmul", block_m=64, block_n=64, splits=splits, stages=2, threads=128)
    check_fp8(device, 5, 24, (fp8_gemm.WINDOW_STEPS + steps) * 128)


@plain_modes
@pytest.mark.parametrize("batch", [(), (1,), (2, 3), (0,)])
def test_fp8_from_the_cast_to_an_activation(device, batch):
    x, w, bias = (random(device, torch.float32, *shape) for shape in ((*batch, 1100), (40, 1100), (40,)))
    (a, a_scales), (b, b_scales) = ops.quantize_fp8(x), ops.quantize_fp8(w, (128, 128))
    options = {"scale": 0.1, "activation": "silu", "out_dtype": torch.float32}
    got = ops.matmul(a, b.T, bias, a_scales=a_scales, b_scales=b_scales.T, **options)
    assert_near(got, functional.silu(0.1 * x @ w.T + bias).cpu().double(), 0.08)


@every_mode
def test_a_nan_stays_in_its_row(device):
    x, w = random(device, torch.bfloat16, 5, 256), random(device, torch.bfloat16, 16, 256)
    (b, b_scales), (packed, options, _) = ops.quantize_fp8(w, (128, 128)), weights(device, x.dtype, 256, 16, 2)

    def results():
        a, a_scales = ops.quantize_fp8(x)
        return torch.cat(
            [ops.matmul(a, b.T, a_scales=a_scales, b_scales=b_scales.T), ops.matmul(x, packed, **options)], 1
        )

    want = results()
    x[1, 200], x[3, 0] = torch.nan, torch.inf
    got = results()
    assert torch.equal(got[::2], want[::2]) and not got[1::2].isfinite().any()


def test_the_packed_form_is_the_documented_one():
    codes = np.random.default_rng(0).integers(0, 16, (150, 3))
    packed = ops.pack_int4(codes)
    k = np.arange(150)
    words = packed[k // 128, :, k % 8 // 2 * 4 + k % 128 // 32]
    assert packed.shape == (2, 3, 16) and ((words >> (k % 32 // 8 * 4 + k % 2 * 16)[:, None] & 15) == codes).all()


@every_mode
@pytest.mark.parametrize(
    ("dtype", "sizes", "has_zeros"),
    [(torch.bfloat16, (3, 144, 1024, 8), False), (torch.float16, (70, 40, 320, 10), True)],
)
def test_int4(device, dtype, sizes, has_zeros):
    check_int4(device, dtype, *sizes, has_zeros)


@plain_modes
@pytest.mark.parametrize("sizes", [(1, 7, 100, 1), (9, 24, 512, 2), (2, 16, 192, 3), (2, 16, 48, 3), (0, 16, 128, 1)])
def test_int4_in_other_groups(device, sizes, monkeypatch):
    monkeypatch.setattr(_tiles, "EXACT_SIZES", 0)
    check_int4(device, torch.bfloat16, *sizes)


@modes(SIMULATED[1], ON_GPU[0])
def test_int4_in_large_tiles(device, monkeypatch):
    force(monkeypatch, "int4_matmul", block_m=128, block_n=256, stages=3)
    check_int4(device, torch.bfloat16, 100, 272, 256, 2)


@plain_modes
def test_int4_in_splits_with_a_bias_and_an_activation(device):
    assert _product_tiles.int4_matmul(_tiles.card_of(torch.ones(1, device=device)), 6, 24, 1024, 2)["splits"] == 2
    a, bias = random(device, torch.float16, 2, 3, 1024), random(device, torch.float32, 24)
    packed, options, dense = weights(device, a.dtype, 1024, 24, 8)
    got = ops.matmul(a, packed, bias, activation="relu", **options)
    assert_near(got, (a.cpu().double() @ dense + bias.cpu()).relu(), 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(1, 2112, 7168), (128, 4096, 2048), (4097, 2048, 1024)])
def test_sizes_of_models(sizes):
    check_fp8("cuda", *sizes)
    first, second = (check_int4("cuda", torch.bfloat16, *sizes, sizes[2] // 128) for _ in "12")
    assert torch.equal(first, second)


def test_numpy_arrays():
    x = np.arange(-300, 300, dtype="float32").reshape(3, 200)
    (a, a_scales), (b, b_scales) = ops.quantize_fp8(x), ops.quantize_fp8(np.ones((200, 2), "float32"), (128, 128))
    assert a.dtype == ml_dtypes.float8_e4m3fn
    got = ops.matmul(a[::-1], b, a_scales=a_scales[::-1], b_scales=b_scales, out_dtype="float32")
    np.testing.assert_allclose(got[:, 0], x.sum(1)[::-1], rtol=0.01, atol=20)


def fp8_call(a_scales=(4, 2), b_scales=(2, 1), dtype=FP8, **options):
    scales = {name: shape and torch.ones(shape) for name, shape in (("a_scales", a_scales), ("b_scales", b_scales))}
    return ops.matmul(torch.ones(4, 256).to(dtype), torch.ones(256, 8).to(dtype), **scales, **options)


def int4_call(k=256, groups=2, dtype=torch.float16, **options):
    a, packed = torch.ones(4, k, dtype=torch.float16), torch.zeros(2, 8, 16, dtype=torch.int32)
    return ops.matmul(a, packed, **{"b_scales": torch.ones(groups, 8, dtype=dtype)} | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fp8_call(a_scales=(2, 4)), r"`a_scales` must have the shape \(4, 2\)"),
        (lambda: fp8_call(b_scales=(1, 2)), r"`b_scales` must have the shape \(2, 1\)"),
        (lambda: fp8_call(b_scales=None), "need both"),
        (lambda: fp8_call(dtype=torch.bfloat16), "but `a` is bfloat16"),
        (lambda: fp8_call(b_zeros=torch.ones(2, 1)), "`b_zeros` goes with"),
        (lambda: int4_call(k=384), r"`b` must have the shape \(3, any, 16\)"),
        (lambda: int4_call(groups=3), "groups of 16, 32, 64"),
        (lambda: int4_call(dtype=torch.float32), "`b_scales` must be float16"),
        (lambda: int4_call(b_scales=None), "need `b_scales`"),
        (lambda: int4_call(b_zeros=torch.ones(8).half()), r"`b_zeros` must have the shape \(2, 8\)"),
        (lambda: int4_call(bias=torch.ones(8, requires_grad=True)), "has no gradient"),
        (lambda: ops.pack_int4(torch.tensor([[-8, 7]])), "range from -8 to 7"),
        (lambda: ops.quantize_fp8(torch.ones(4, 4), (1, 32)), r"must be \(1, 128\) or"),
        (lambda: ops.quantize_fp8(torch.ones(4), (128, 128)), "too few axes"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(TilewrightError, match=message):
        call()
