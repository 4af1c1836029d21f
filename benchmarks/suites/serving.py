"""The ops that serve language models, with their default tiles, beside dense cuBLAS or a device copy."""

import importlib.util
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from torch.nn import functional

from benchmarks.case import Candidate, Case, random
from benchmarks.suites.ops import RowOp, gradients, ours

FP8 = "float8_e4m3fn"


def copy_of(size_bytes):
    """A device copy that moves as many bytes as the case: it reads half of them, and writes the other half."""

    def prepare(t):
        source = torch.ones(1, size_bytes // 8, device=t.outputs[0].device)
        target = torch.empty_like(source)
        return lambda: target.copy_(source)[:, -1:]

    return Candidate(
        "vendor", "device copy", prepare, "copy", reference=lambda t: [t.outputs[0].new_ones(1, 1).float()]
    )


def dense(operands):
    """cuBLAS on the same number of operations. `operands(t)` gives a matrix of rows and one of weights."""

    def reference(t):
        a, weights = operands(t)
        return [a.float() @ weights.float().T]

    def prepare(t):
        a, weights = operands(t)
        if a.element_size() == 2:
            return partial(torch.mm, a, weights.T)
        one = torch.ones((), device=a.device)
        return partial(torch._scaled_mm, a, weights.T, one, one, out_dtype=torch.bfloat16)

    return Candidate("vendor", "dense cuBLAS", prepare, "dense", reference=reference)


def block_scaled(device, block_rows, *shape):
    """fp8 values, their scales, and a function that gives what they stand for."""
    *batch, rows, k = shape
    values = random(device, FP8, *shape)
    scales = torch.rand(*batch, -(-rows // block_rows), k // 128, device=device) + 0.5

    def meaning():
        each_row = scales.repeat_interleave(block_rows, -2)[..., :rows, :, None]
        return (values.float().unflatten(-1, (-1, 128)) * each_row).flatten(-2)

    return values, scales, meaning


@dataclass
class BlockScaled(Case):
    m: int
    n: int
    k: int
    unit = "TFLOP/s"

    def __post_init__(self):
        self.title, self.amount = f"fp8 with block scales {self.m}x{self.n}x{self.k}", 2 * self.m * self.n * self.k

    def tensors(self, device):
        a, a_scales, left = block_scaled(device, 1, self.m, self.k)
        w, w_scales, right = block_scaled(device, 128, self.n, self.k)
        a_scales, out = a_scales.T.contiguous().T, random(device, "bfloat16", self.m, self.n)
        return SimpleNamespace(a=a, w=w, a_scales=a_scales, w_scales=w_scales, left=left, right=right, outputs=[out])

    def reference(self, t):
        return [t.left() @ t.right().T]

    def cublas(self, t):
        if not t.a.is_cuda:  # PyTorch has block scales only on a GPU
            return lambda: self.reference(t)
        return partial(torch._scaled_mm, t.a, t.w.T, t.a_scales, t.w_scales.T, out_dtype=torch.bfloat16)

    def deep_gemm(self, t):
        from deep_gemm import fp8_gemm_nt

        return partial(fp8_gemm_nt, (t.a, t.a_scales), (t.w, t.w_scales), t.outputs[0], compiled_dims="nk")

    def candidates(self):
        yield ours(lambda ops, t: partial(ops.matmul, t.a, t.w.T, a_scales=t.a_scales, b_scales=t.w_scales.T))
        yield Candidate("vendor", "cuBLAS", self.cublas)
        if importlib.util.find_spec("deep_gemm"):
            yield Candidate("vendor", "DeepGEMM", self.deep_gemm, "DeepGEMM")


@dataclass
class Quantize(Case):
    rows: int
    cols: int
    unit, tolerance = "GB/s", 5e-2

    def __post_init__(self):
        self.title, self.amount = f"quantize_fp8 {self.rows}x{self.cols}", 3 * self.rows * self.cols

    def tensors(self, device):
        x = random(device, "bfloat16", self.rows, self.cols)
        return SimpleNamespace(x=x, outputs=[torch.empty_like(x)])

    def reference(self, t):
        blocks = t.x.float().unflatten(1, (-1, 128))
        scales = blocks.abs().amax(-1) / 448
        return [(blocks / scales[..., None]).flatten(1), scales]

    def candidates(self):
        yield ours(lambda ops, t: partial(ops.quantize_fp8, t.x))
        yield copy_of(self.amount)


@dataclass
class Int4(Case):
    """With few rows the figure is the packed weights' bytes a second."""

    m: int
    n: int
    k: int
    has_zeros: bool = False

    def __post_init__(self):
        self.title = f"W4A16 {self.m}x{self.n}x{self.k}" + " with zero points" * self.has_zeros
        self.unit = "GB/s" if self.m <= 16 else "TFLOP/s"
        self.amount = self.n * self.k // 2 if self.m <= 16 else 2 * self.m * self.n * self.k

    def tensors(self, device):
        a, out = (random(device, "bfloat16", self.m, side) for side in (self.k, self.n))
        codes = torch.randint(16, (self.k, self.n), device=device, dtype=torch.uint8)
        scales = random(device, "bfloat16", self.k // 128, self.n)
        zeros = torch.randint_like(scales, 16) if self.has_zeros else None
        centred = codes.bfloat16().unflatten(0, (-1, 128)) - (zeros[:, None] if self.has_zeros else 8)
        weights = (centred * scales[:, None]).flatten(0, 1).T.contiguous()
        return SimpleNamespace(a=a, codes=codes, scales=scales, zeros=zeros, weights=weights, outputs=[out])

    def reference(self, t):
        return [t.a.float() @ t.weights.float().T]

    def humming(self, t):
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        layer = HummingLayer(self.n, self.k, {"dtype": "uint4", "group_size": 128}, torch_dtype=torch.bfloat16).cuda()
        words = (t.codes[::2] | t.codes[1::2] << 4).T.contiguous().view(torch.int32)
        layer.load_from_tensors({"weight": words, "weight_scale": t.scales.T})
        layer.transform()
        # Its own choice for these rows. Left to itself, it first compiles a kernel for every number of rows.
        return partial(layer, t.a, tuning_config=get_heuristics_config(layer.humming_config, self.m))

    def candidates(self):
        yield ours(lambda ops, t: partial(ops.matmul, t.a, ops.pack_int4(t.codes), b_scales=t.scales, b_zeros=t.zeros))
        yield dense(lambda t: (t.a, t.weights))
        if self.m <= 16:
            yield copy_of(self.amount)
        if importlib.util.find_spec("humming") and not self.has_zeros:
            yield Candidate("vendor", "Humming", self.humming, "Humming")


@dataclass
class Experts(Case):
    """Each token's row is gathered for each of its experts, and the results are scattered back to the tokens' order."""

    tokens: int
    top_k: int
    experts: int
    n: int
    k: int
    fp8: bool = False
    unit = "TFLOP/s"

    def __post_init__(self):
        self.title = f"{self.tokens} tokens to {self.top_k} of {self.experts} experts, {self.n}x{self.k}"
        self.title += " fp8" * self.fp8
        self.amount = 2 * self.tokens * self.top_k * self.n * self.k

    def tensors(self, device):
        t = SimpleNamespace(scales={}, outputs=[random(device, "bfloat16", self.tokens * self.top_k, self.n)])
        shapes = (self.tokens, self.k), (self.experts, self.n, self.k)
        if self.fp8:
            t.x, x_scales, t.left = block_scaled(device, 1, *shapes[0])
            t.w, w_scales, t.right = block_scaled(device, 128, *shapes[1])
            t.scales = {"a_scales": x_scales, "b_scales": w_scales.mT}
        else:
            t.x, t.w = (random(device, "bfloat16", *shape) for shape in shapes)
            t.left, t.right = t.x.float, t.w.float
        ids, order = torch.rand(self.tokens, self.experts, device=device).topk(self.top_k).indices.flatten().sort()
        t.counts = ids.bincount(minlength=self.experts)
        t.route = {"offsets": t.counts.cumsum(0).int(), "gather": order.int() // self.top_k, "scatter": order.int()}
        return t

    def pytorch(self, t, x, w):
        groups = x[t.route["gather"]].split(t.counts.tolist())
        return torch.cat([rows @ matrix.T for rows, matrix in zip(groups, w)])[t.route["scatter"].argsort()]

    def reference(self, t):
        return [self.pytorch(t, t.left(), t.right())]

    def candidates(self):
        yield ours(lambda ops, t: partial(ops.grouped_matmul, t.x, t.w.mT, **t.route, **t.scales))
        yield dense(lambda t: (torch.cat([t.x] * self.top_k), t.w[0]))


class ExpertGradients(Experts):
    def __post_init__(self):
        super().__post_init__()
        self.title, self.amount = f"gradients of {self.title}", 2 * self.amount

    def tensors(self, device):
        t = super().tensors(device)
        t.d_out = t.outputs[0].clone()
        return t

    def reference(self, t):
        return gradients(partial(self.pytorch, t), (t.left(), t.right()), t.d_out.float())()

    def candidates(self):
        yield ours(lambda ops, t: gradients(lambda x, w: ops.grouped_matmul(x, w.mT, **t.route), (t.x, t.w), t.d_out))


@dataclass
class Paged(Case):
    """Pages are shuffled, and stored by token and then by head. Lengths vary from half of `longest` up."""

    batch: int
    longest: int
    tokens: int = 1
    dtype: str = "bfloat16"
    page: int = 16
    heads: int = 64
    kv_heads: int = 8
    dim: int = 128
    unit, v_dim = "GB/s", None

    def __post_init__(self):
        self.title = f"pages of {self.page}, B{self.batch} S{self.longest} tokens={self.tokens} {self.dtype}"
        generator = torch.Generator().manual_seed(0)
        self.lengths = torch.randint(self.longest // 2, self.longest + 1, (self.batch,), generator=generator).tolist()
        self.amount = 2 * sum(self.lengths) * self.kv_heads * self.dim * getattr(torch, self.dtype).itemsize

    def tensors(self, device):
        pages = self.batch * self.longest // self.page
        q = random(device, "bfloat16", self.batch, self.tokens, self.heads, self.dim)
        k = random(device, self.dtype, pages, self.page, self.kv_heads, self.dim)
        v = None if self.v_dim else random(device, self.dtype, *k.shape)
        table = torch.randperm(pages, device=device, dtype=torch.int32).view(self.batch, -1)
        lengths = torch.tensor(self.lengths, dtype=torch.int32, device=device)
        return SimpleNamespace(q=q, k=k, v=v, table=table, lengths=lengths, outputs=[torch.empty_like(q)])

    def reference(self, t):
        def one(q, pages, length):
            k = t.k[pages].flatten(0, 1)[:length].float()
            v = k[..., : self.v_dim] if self.v_dim else t.v[pages].flatten(0, 1)[:length].float()
            scores = torch.einsum("thgd,shd->hgts", q.float().unflatten(1, (self.kv_heads, -1)), k) * self.dim**-0.5
            later = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(length - self.tokens + 1)
            return torch.einsum("hgts,shd->thgd", scores.masked_fill(later, -torch.inf).softmax(-1), v).flatten(1, 2)

        return [torch.stack(list(map(one, t.q, t.table, self.lengths)))]

    def op(self, ops, t):
        k, v = (None if cache is None else cache.transpose(1, 2) for cache in (t.k, t.v))
        return partial(ops.attention_decode, t.q, k, v, t.lengths, page_table=t.table, v_dim=self.v_dim)

    def candidates(self):
        yield ours(self.op)
        yield copy_of(self.amount)


@dataclass
class Latent(Paged):
    page: int = 64
    heads: int = 128
    kv_heads: int = 1
    dim: int = 576
    unit, v_dim = "TFLOP/s", 512

    def __post_init__(self):
        self.title, self.lengths = f"latent B{self.batch} S{self.longest} H{self.heads}", [self.longest] * self.batch
        self.amount = 2 * sum(self.lengths) * self.tokens * self.heads * (self.dim + self.v_dim)

    def candidates(self):
        yield ours(self.op)
        yield copy_of(2 * sum(self.lengths) * self.dim)


@dataclass
class Loss(Case):
    rows: int
    classes: int
    unit = "GB/s"

    def __post_init__(self):
        self.title, self.amount = f"cross_entropy {self.rows}x{self.classes}", 2 * self.rows * self.classes

    def tensors(self, device):
        x, target = random(device, "bfloat16", self.rows, self.classes), torch.randint(self.classes, (self.rows,))
        return SimpleNamespace(x=x, target=target.to(device), outputs=[random(device, "bfloat16", 1)])

    def call(self, function, t, x):
        return partial(function, x, t.target)

    def reference(self, t):
        return [self.call(functional.cross_entropy, t, t.x.float())().reshape(1)]

    def candidates(self):
        yield ours(lambda ops, t: self.call(ops.cross_entropy, t, t.x))
        yield Candidate("vendor", "PyTorch", lambda t: self.call(functional.cross_entropy, t, t.x))
        yield copy_of(self.amount)


class LossGradient(Loss):
    def __post_init__(self):
        super().__post_init__()
        self.title, self.amount = f"gradient of {self.title}", 2 * self.amount

    def call(self, function, t, x):
        return gradients(partial(function, target=t.target), [x], x.new_ones(()))

    def reference(self, t):
        return self.call(functional.cross_entropy, t, t.x.float())()


def fp8():
    """Shapes of DeepSeek-V3."""
    sizes = [(64, 2112, 7168), (64, 7168, 16384), (128, 24576, 1536), (4096, 4096, 7168), (4096, 7168, 2048)]
    return [*(BlockScaled(*size) for size in (*sizes, (4096, 32768, 512))), Quantize(16384, 7168)]


def int4():
    sizes = [(1, 28672, 8192), (16, 28672, 8192), (16, 28672, 8192, True), (1, 4096, 4096), (4096, 8192, 8192)]
    return [Int4(*size) for size in sizes]


def experts():
    sizes = (8192, 4, 32, 2048, 4096)
    return [Experts(*sizes), Experts(*sizes, fp8=True), ExpertGradients(*sizes)]


def decode():
    return [Paged(64, 4096), Paged(64, 4096, tokens=8), Paged(64, 4096, dtype=FP8), Latent(132, 4096)]


def vocabulary():
    return [Loss(4096, 128256), LossGradient(4096, 128256), Loss(8192, 50257), RowOp("softmax", 4096, 128256)]
