"""Compiles every op, gradient and example for each family of GPUs that the NVRTC in use knows, and says so in JSON.

Nothing runs, so the sizes can be those of real models.
"""

import json
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch

import tilewright
from tests.cuda.test_compiler import using
from tilewright import cuda, ops
from tilewright.cuda.architecture import fullest

EXAMPLES = Path(__file__).parents[2] / "examples"
# These have no kernels of their own, or need a model.
NOT_RUN = {"harness", "demo", "gpt2", "llama"}
FP8 = torch.float8_e4m3fn


def tensor(*shape, dtype=torch.bfloat16, grad=True):
    return torch.empty(shape, dtype=dtype, requires_grad=grad)


def attention():
    yield ops.attention(*[tensor(1, 2, 1024, 128)] * 3, causal=True)
    yield ops.attention(*[tensor(1, 2, 1000, 64, dtype=torch.float16)] * 3)


def attention_varlen():
    starts = torch.tensor([0, 300, 1024], dtype=torch.int32)
    yield ops.attention_varlen(*[tensor(1024, 2, 64, dtype=torch.float16, grad=False)] * 3, starts)


def attention_decode():
    yield ops.attention_decode(tensor(1, 8, 128, grad=False), *[tensor(1, 2, 4096, 128, grad=False)] * 2)
    lengths, table = torch.zeros(2, dtype=torch.int32), torch.zeros(2, 32, dtype=torch.int32)
    pages = tensor(64, 2, 16, 128, dtype=FP8, grad=False)
    for tokens in (1, 8):
        yield ops.attention_decode(tensor(2, tokens, 16, 128, grad=False), pages, pages, lengths, page_table=table)
    cache = tensor(2, 6, 2048, 64, grad=False)
    yield ops.attention_decode(tensor(2, 6, 64, grad=False), cache, cache, lengths)
    q, latent = tensor(2, 128, 576, grad=False), tensor(64, 1, 64, 576, grad=False)
    yield ops.attention_decode(q, latent, None, lengths, page_table=table, v_dim=512)


def cross_entropy():
    yield ops.cross_entropy(tensor(8, 128256), torch.zeros(8, dtype=torch.int64))


def grouped_matmul():
    offsets, rows = torch.zeros(4, dtype=torch.int32), torch.zeros(1024, dtype=torch.int32)
    yield ops.grouped_matmul(tensor(512, 512), tensor(4, 512, 512).mT, offsets, gather=rows, scatter=rows)
    a, b = tensor(1024, 512, dtype=FP8, grad=False), tensor(4, 512, 512, dtype=FP8, grad=False)
    yield ops.grouped_matmul(a, b.mT, offsets, a_scales=torch.empty(1024, 4), b_scales=torch.empty(4, 4, 4))


def pack_int4():
    packed = ops.pack_int4(torch.zeros(1024, 256, dtype=torch.uint8))
    scales = tensor(8, 256, grad=False)
    yield ops.matmul(tensor(16, 1024, grad=False), packed, b_scales=scales, b_zeros=scales)


def quantize_fp8():
    (a, a_scales), (b, b_scales) = (ops.quantize_fp8(tensor(256, 512, grad=False), (rows, 128)) for rows in (1, 128))
    yield ops.matmul(a, b.T, a_scales=a_scales, b_scales=b_scales.T)


def matmul():
    yield ops.matmul(*[tensor(512, 512, dtype=torch.float16)] * 2)
    for dtype in (torch.float32, FP8):
        matrix = tensor(256, 256, dtype=dtype, grad=False)
        yield ops.matmul(matrix, matrix.T, out_dtype=torch.float32)


def rms_norm():
    yield ops.rms_norm(tensor(8, 20000, grad=False), tensor(20000, grad=False))


def layer_norm():
    yield ops.layer_norm(tensor(64, 768), tensor(768), tensor(768))


def softmax():
    yield ops.softmax(tensor(64, 512))
    for cols in (20000, 128256):
        yield ops.softmax(tensor(8, cols, grad=False))


def scatter_elements():
    data = tensor(64, 256, grad=False)
    yield ops.scatter_elements(data, torch.zeros(64, 256, dtype=torch.int64), data, reduction="mean")


def gather_elements():
    yield ops.gather_elements(tensor(64, 256), torch.zeros(64, 256, dtype=torch.int64))


def shipped_kernels(arch):
    """Each distinct kernel, with the tiles that are chosen for this architecture."""
    found = []
    with (
        mock.patch.dict(os.environ, TILEWRIGHT_SIMULATE=arch),
        mock.patch.object(tilewright.JITKernel, "__call__", lambda kernel, *_: found.append(kernel)),
        mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]),
        mock.patch("harness.check"),
    ):
        for name in ops.__all__:
            for result in globals()[name]():
                if result.requires_grad:
                    result.backward(torch.empty_like(result))
        for script in sorted(EXAMPLES.rglob("*.py")):
            if NOT_RUN.isdisjoint(script.relative_to(EXAMPLES).with_suffix("").parts):
                names = runpy.run_path(str(script), run_name="__main__")
                found += [value for value in names.values() if isinstance(value, tilewright.JITKernel)]
    return list(dict.fromkeys(found))


def families(release):
    """For each set of instructions, the desktop GPU that has the least shared memory."""
    entries = map(cuda.capability, cuda.supported_capabilities(release))
    desktop = [fullest(entry.version) for entry in entries if entry.version >= (7, 5) and not entry.jetson]
    chosen = {}
    for arch in sorted(desktop, key=lambda arch: arch.shared_bytes_per_block):
        chosen.setdefault(arch.features, arch)
    return sorted(chosen.values(), key=lambda arch: arch.capability)


if __name__ == "__main__":
    tilewright.disable_cache()
    compiler = cuda.find_compiler("sm_80")
    for arch in families(compiler.version):
        limited = arch.limited_to(compiler.version)
        compiler.compile(using(limited.features), limited)
        cubins = [(kernel.prim_func.name, kernel.cubin(arch)) for kernel in shipped_kernels(arch.name)]
        facts = {
            "release": compiler.version,
            "arch": arch.name,
            "built": [name for name, cubin in cubins if cubin.startswith(b"\x7fELF")],
            "call_the_driver": [name for name, cubin in cubins if b"__cuda_syscall" in cubin],
        }
        print(json.dumps(facts), flush=True)
