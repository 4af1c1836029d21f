"""Triton's side. Each plain function takes tensors and a tile shape, and gives a call that launches the kernel."""

import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


def _launcher(kernel, grid, *arguments, **options):
    def launch():
        kernel[grid](*arguments, **options)

    return launch


@triton.jit
def _add(a, b, c, n, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(c + at, tl.load(a + at, at < n) + tl.load(b + at, at < n), at < n)


def add(a, b, c, tile=1024):
    return _launcher(_add, (triton.cdiv(len(a), tile),), a, b, c, len(a), tile)


@triton.jit
def _gemm_tile(a, b, c, tile, rows, cols, steps, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    # Tiles go in bands of 8 rows, so that blocks which run together share operands in L2.
    band = tile // (8 * cols) * 8
    height = tl.minimum(rows - band, 8)
    row = (band + tile % (8 * cols) % height) * BM
    col = tile % (8 * cols) // height * BN
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(steps):
        acc = tl.dot(a.load([row, step * BK]), b.load([col, step * BK]).T, acc)
    c.store([row, col], acc.to(c.dtype))


@triton.jit
def _gemm(
    a, b, c, ROWS: tl.constexpr, COLS: tl.constexpr, STEPS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    BK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    if BLOCKS < ROWS * COLS:
        for tile in tl.range(tl.program_id(0), ROWS * COLS, BLOCKS, flatten=True):
            _gemm_tile(a, b, c, tile, ROWS, COLS, STEPS, BM, BN, BK)
    else:
        _gemm_tile(a, b, c, tl.program_id(0), ROWS, COLS, STEPS, BM, BN, BK)


def gemm(a, b, c, block_m, block_n, block_k, stages, threads, persistent=False):
    (m, k), n = a.shape, len(b)
    rows, cols = triton.cdiv(m, block_m), triton.cdiv(n, block_n)
    blocks = rows * cols
    if persistent:
        blocks = min(blocks, torch.cuda.get_device_properties(a.device).multi_processor_count)
    boxes = ((a, [block_m, block_k]), (b, [block_n, block_k]), (c, [block_m, block_n]))
    maps = [TensorDescriptor.from_tensor(tensor, box) for tensor, box in boxes]
    sizes = (rows, cols, triton.cdiv(k, block_k), block_m, block_n, block_k, blocks)
    return _launcher(_gemm, (blocks,), *maps, *sizes, num_stages=stages, num_warps=threads // 32)


@triton.jit
def _attend(q, k, v, acc, peak, total, base, row, first, end, scale, BN: tl.constexpr, MASKED: tl.constexpr):
    for key in tl.range(first, end, BN):
        scores = tl.dot(q, k.load([base + key, 0]).T)
        if MASKED:
            seen = row + tl.arange(0, q.shape[0])[:, None] >= key + tl.arange(0, BN)[None, :]
            scores = tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        rescale = tl.exp2(peak - new_peak)
        total = total * rescale + tl.sum(weights, 1)
        acc = tl.dot(weights.to(q.dtype), v.load([base + key, 0]), acc * rescale[:, None])
        peak = new_peak
    return acc, peak, total


@triton.jit
def _attention(
    queries, k, v, out, scale, SEQ: tl.constexpr, DIM: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
    CAUSAL: tl.constexpr,
):  # fmt: skip
    row = (tl.num_programs(0) - 1 - tl.program_id(0)) * BM  # the longest causal rows first
    base = tl.program_id(1) * SEQ
    q = queries.load([base + row, 0])
    acc = tl.zeros((BM, DIM), tl.float32)
    peak = tl.full((BM,), float("-inf"), tl.float32)
    total = tl.zeros((BM,), tl.float32)
    if CAUSAL:
        acc, peak, total = _attend(q, k, v, acc, peak, total, base, row, 0, row, scale, BN, False)
        acc, peak, total = _attend(q, k, v, acc, peak, total, base, row, row, row + BM, scale, BN, True)
    else:
        acc, peak, total = _attend(q, k, v, acc, peak, total, base, row, 0, SEQ, scale, BN, False)
    out.store([base + row, 0], (acc / total[:, None]).to(out.dtype))


def attention(q, k, v, out, causal, block_m, block_n, stages, threads):
    """For contiguous (batch, heads, seq, dim) tensors whose length the tiles divide."""
    batch, heads, seq, dim = q.shape
    boxes = zip((q, k, v, out), (block_m, block_n, block_n, block_m))
    maps = [TensorDescriptor.from_tensor(tensor.view(-1, dim), [rows, dim]) for tensor, rows in boxes]
    sizes = (dim**-0.5 * math.log2(math.e), seq, dim, block_m, block_n, causal)
    grid = (seq // block_m, batch * heads)
    return _launcher(_attention, grid, *maps, *sizes, num_stages=stages, num_warps=threads // 32)


@triton.jit
def _rows(source, weight, bias, target, eps, COLS: tl.constexpr, KIND: tl.constexpr):
    col = tl.arange(0, COLS)
    at = tl.program_id(0).to(tl.int64) * COLS + col
    x = tl.load(source + at).to(tl.float32)
    if KIND == "softmax":
        x = tl.exp(x - tl.max(x, 0))
        x /= tl.sum(x, 0)
    else:
        if KIND == "layer_norm":
            x -= tl.sum(x, 0) / COLS
        x *= tl.rsqrt(tl.sum(x * x, 0) / COLS + eps) * tl.load(weight + col).to(tl.float32)
        if KIND == "layer_norm":
            x += tl.load(bias + col).to(tl.float32)
    tl.store(target + at, x.to(target.dtype.element_ty))


def rows(kind, x, weight, bias, y, eps, threads):
    """RMSNorm, LayerNorm or softmax, for rows whose length is a power of two."""
    return _launcher(_rows, (len(x),), x, weight, bias, y, eps, x.shape[1], kind, num_warps=threads // 32)
