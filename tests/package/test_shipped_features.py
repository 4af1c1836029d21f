"""Which optimisations the kernels of the ops and the examples get on Hopper. Nothing is compiled or run."""

import pytest

from tests.support.remarks import made, missed

pytest.importorskip("torch")

PIPELINED = {"wgmma", "pipelining"}
GEMM = PIPELINED | {"persistence", "tile_order", "tma_store"}
ATTENTION = PIPELINED | {"persistence", "tma_store", "overlap", "deferred_sum", "folded_clear", "skipped_mask"}

# For each program: what its kernels get, and all that they may miss. One of them must be of each kind that is listed.
KINDS = {
    "attention": [(ATTENTION, set())],
    "attention_backward": [(PIPELINED | {"tma_store", "skipped_mask"}, {"overlap", "persistence"})],
    "attention_decode": [
        (PIPELINED | {"persistence", "overlap", "deferred_sum"}, {"tma_store", "split_k"}),
        (PIPELINED | {"persistence"}, {"overlap", "skipped_mask", "tma_store"}),  # several tokens, over fp8
        (PIPELINED | {"tma_store"}, {"overlap", "persistence", "fragment_in_registers"}),  # latent heads
    ],
    "cross_entropy": [({"prefetch"}, set())],
    "fp8_decode": [(PIPELINED | {"persistence", "deferred_sum"}, {"overlap"})],
    "fp8_gemm": [(GEMM, set())],
    "grouped_gemm": [(GEMM - {"tma_store"}, set())],
    "grouped_outer": [(GEMM, set())],
    "int4_gemm": [(PIPELINED | {"persistence"}, {"tma_store"})],
    "gemm": [
        (GEMM, set()),
        (PIPELINED, {"tma_load", "tma_store", "vectors"}),  # rows of an odd length
        ({"pipelining", "tile_order"}, {"more_threads"}),  # full float32, without tensor cores
    ],
    "softmax": [(set(), set()), (set(), {"vectors"})],  # the second has rows of an odd length
}
PLAIN = [(set(), set())]


def test_each_kernel_gets_its_optimisations():
    from tests.package.shipped_kernels import shipped_kernels

    seen = set()
    for kernel in shipped_kernels("sm_90a"):
        name, got, lost = kernel.prim_func.name, made(kernel), missed(kernel)
        kinds = [n for n, (wanted, excused) in enumerate(KINDS.get(name, PLAIN)) if wanted <= got and lost <= excused]
        assert kinds, f"{name} gets {sorted(got)}, and misses {sorted(lost)}"
        seen.add((name, kinds[0]))
    assert seen >= {(name, n) for name, kinds in KINDS.items() for n in range(len(kinds))}
