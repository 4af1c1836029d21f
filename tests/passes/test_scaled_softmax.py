"""Under fast math, a softmax's scale and change of base cost one multiply-add, unless its scores may be huge."""

import numpy as np
import pytest

import tilewright
import tilewright.language as T
from tests.support.modes import every_mode
from tilewright import passes
from tilewright.cuda.architecture import architecture
from tilewright.ir.arithmetic import nodes
from tilewright.ir.expr import Op
from tilewright.ir.program import Facts
from tilewright.ir.statements import Store
from tilewright.ir.traverse import find

N, SCALE = 64, 0.3
WORDINGS = ["in the exponent", "in its own loop", "before the mask", "with the mask", "kept"]


def softmax(wording, hidden):
    """Row 0 is hidden whole."""

    @T.prim_func
    def main(A: T.Tensor((N, N), "float16"), P: T.Tensor((2, N, N), "float32"), Peak: T.Tensor((N,), "float32")):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((N, N), "float16")
            s, peak = T.alloc_fragment((N, N), "float32"), T.alloc_fragment((N,), "float32")
            T.copy(A, a)
            T.fill(peak, hidden)
            T.gemm(a, a, s, clear_accum=True)
            if wording == "before the mask":
                for i, j in T.Parallel(N, N):
                    s[i, j] /= 1 / SCALE
            for i, j in T.Parallel(N, N):
                s[i, j] = T.if_then_else(j < i, s[i, j] * SCALE if wording == "with the mask" else s[i, j], hidden)
            if wording in ("in its own loop", "kept"):
                for i, j in T.Parallel(N, N):
                    s[i, j] *= SCALE
            T.reduce_max(s, peak, dim=1, clear=False)
            for i, j in T.Parallel(N, N):
                gap = s[i, j] - peak[i]
                P[0, i, j] = T.exp(gap * SCALE if wording == "in the exponent" else gap)
            if wording == "kept":
                T.copy(s, P[1, :, :])
            T.copy(peak, Peak)

    return tilewright.compile(main, pass_configs={"tl.enable_fast_math": True})


@every_mode
@pytest.mark.parametrize("hidden", [-np.inf, -1e30])
@pytest.mark.parametrize("wording", WORDINGS)
def test_the_weights_are_as_written(mode, wording, hidden):
    a = np.random.default_rng(0).integers(-1, 2, (N, N)).astype("f2")
    mode.run(softmax(wording, hidden), a, p := np.zeros((2, N, N), "f4"), peak := np.zeros(N, "f4"))
    scores = np.where(np.tri(N, k=-1), a.astype("f8") @ a * SCALE, -np.inf)[1:]
    top = scores.max(1, keepdims=True)
    np.testing.assert_allclose(p[0, 1:], np.exp(scores - top), rtol=1e-4, atol=1e-30)
    np.testing.assert_allclose(peak[1:] * (SCALE if wording == "in the exponent" else 1), top[:, 0], rtol=1e-6)
    np.testing.assert_array_equal(p[0, 0], np.nan if hidden == -np.inf else 1)
    if wording == "kept":
        np.testing.assert_allclose(p[1, 1:].clip(-1e9), scores.clip(-1e9), rtol=1e-6)


def stored_operations(kernel):
    """Those made for each score."""
    stages = {}
    next(passes.lowerings(passes.prepared(kernel.prim_func), architecture("sm_90a"), Facts(), stages.__setitem__))
    values = [store.value for store in find(stages["tile.fold_exponentials"].body, Store)]
    return sorted(n.name for n in nodes(*values) if isinstance(n, Op) and n.dtype.is_float and len(n.variables) == 2)


@pytest.mark.parametrize("wording", WORDINGS[:-1])
def test_each_score_is_multiplied_once(wording):
    assert stored_operations(softmax(wording, -np.inf)) == ["exp2", "mul", "select", "sub"]


def capped_softmax(cap):
    @T.prim_func
    def main(A: T.Tensor((N, N), "float16"), P: T.Tensor((N, N), "float32"), Peak: T.Tensor((N,), "float32")):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((N, N), "float16")
            s, peak = T.alloc_fragment((N, N), "float32"), T.alloc_fragment((N,), "float32")
            T.copy(A, a)
            T.gemm(a, a, s, clear_accum=True)
            for i, j in T.Parallel(N, N):
                s[i, j] = T.if_then_else(j <= i, T.tanh(s[i, j] / 8) * cap, -T.infinity("float32"))
            T.reduce_max(s, peak, dim=1)
            for i, j in T.Parallel(N, N):
                P[i, j] = T.exp2(s[i, j] - peak[i])
            T.copy(peak, Peak)

    return tilewright.compile(main, pass_configs={"tl.enable_fast_math": True})


@every_mode
@pytest.mark.parametrize("cap", [30.0, -30.0])
def test_capped_weights_are_as_written(mode, cap):
    a = np.random.default_rng(0).integers(-1, 2, (N, N)).astype("f2")
    mode.run(capped_softmax(cap), a, p := np.zeros((N, N), "f4"), peak := np.zeros(N, "f4"))
    scores = np.where(np.tri(N), np.tanh(a.astype("f8") @ a / 8) * cap, -np.inf)
    np.testing.assert_allclose(p, np.exp2(scores - scores.max(1, keepdims=True)), rtol=3e-2)
    np.testing.assert_allclose(peak, scores.max(1), rtol=1e-3)


@pytest.mark.parametrize(("cap", "is_sunk"), [(30.0, True), (-30.0, False), (1e9, False)])
def test_a_moderate_cap_is_applied_with_the_exponential(cap, is_sunk):
    assert ("_unscaled" in capped_softmax(cap).get_kernel_source("sm_90a")) == is_sunk
