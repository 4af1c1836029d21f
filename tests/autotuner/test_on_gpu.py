import pytest

import tilewright
import tilewright.language as T

torch = pytest.importorskip("torch")

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(90, method="thread")]


def test_candidates_that_fault_hang_or_are_wrong_lose_and_the_gpu_survives(caplog, tmp_path, monkeypatch):
    n = 1 << 24

    @tilewright.jit(out_idx=[1])
    def double(threads, flaw=None):
        @T.prim_func
        def double(src: T.Tensor((n,), "float32"), dst: T.Tensor((n,), "float32")):
            with T.Kernel(n // threads // 4, threads=threads) as block:
                if flaw == "faults":
                    T.device_assert(src[0] > 5)
                if flaw == "hangs":
                    for _ in T.serial(T.if_then_else(block == 0, 2**24, 0)):  # not for ever, in case the test fails
                        T.atomic_add(dst[T.int32(T.atomic_add(dst[0], 0.0, return_prev=True) > 1e30)], 0.0)
                for i in T.Parallel(threads * 4):
                    dst[block * threads * 4 + i] = src[block * threads * 4 + i] * (3 if flaw == "is wrong" else 2)

        return double

    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    caplog.set_level("INFO", "tilewright")
    configs = [*({"threads": 256, "flaw": flaw} for flaw in ("faults", "hangs", "is wrong")), {"threads": 4}]
    tuned = tilewright.autotune([*configs, {"threads": 256}], ref_prog=lambda x: x * 2, warmup=1, rep=5, timeout=3)
    kernel, x = tuned(double)(), torch.randn(n, device="cuda")
    assert kernel.config == {"threads": 256} and torch.equal(kernel(x), x * 2)
    assert 0.5 < kernel.latency / kernel.ref_latency < 2
    for fate in ("'faults'} is skipped", "'hangs'} is skipped: it did not finish", "'is wrong'} is skipped"):
        assert fate in caplog.text
