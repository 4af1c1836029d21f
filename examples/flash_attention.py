"""Flash attention at a length that no tile divides. The program is in tilewright/ops/programs/attention.py."""

import numpy as np
from harness import check, exact, has_large_tiles, on_gpu, poisoned, random

from tilewright.ops.programs.attention import attention
from tilewright.ops.programs.attention_problem import AttentionProblem


def reference(q, k, v, causal):
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights = np.tril(weights) if causal else weights
    return weights / weights.sum(axis=-1, keepdims=True) @ v


def run(batch, heads, seq, dim, causal):
    shape = (batch, heads, seq, dim)
    q, k, v = (random(shape, "bfloat16") for _ in "qkv")
    out = poisoned(shape, "bfloat16")

    problem = AttentionProblem(batch, heads, heads, seq, seq, dim, "bfloat16", causal=causal)
    block_m, block_n = (128, 128) if has_large_tiles() else (64, 32)
    kernel = attention(problem, block_m=block_m, block_n=block_n, stages=2, threads=2 * block_m)
    kernel(q, k, v, out, None, None, None)  # no log-sum-exp is kept, and the sequences are not packed

    title = f"{'causal' if causal else 'full'} attention B{batch} H{heads} S{seq} D{dim}"
    check(title, out, reference(exact(q), exact(k), exact(v), causal), 1e-2)
    return kernel


if __name__ == "__main__":
    for causal in (False, True):
        run(*((2, 4, 1000, 128) if on_gpu() else (1, 1, 300, 64)), causal)
