import pytest

import tilewright
import tilewright.language as T
from tests.support.small_kernels import increment, scale_program, shifted
from tilewright.profiler import supply

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def test_kernels_and_jitted_functions_stay_in_one_graph(device):
    double = tilewright.compile(scale_program(T.dynamic("n")), out_idx=[1])
    shift, bump, make = tilewright.jit(shifted), tilewright.jit(increment), tilewright.jit(scale_program, out_idx=[1])

    @torch.compile(fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    def model(x, tile, factor):
        y = double(x + 1)
        bump(y)
        return make(x.shape[0], factor=factor)(shift(y, 0.5, tile=tile)) - 1

    for n, tile, factor in [(6, 32, 3.0), (9, 64, 0.5), (70, 96, 4.0)]:
        x = torch.arange(n, dtype=torch.float32, device=device)
        torch.testing.assert_close(model(x, tile, factor), ((x + 1) * 2 + 1.5) * factor - 1)


def test_the_custom_operator_passes_opcheck(device):
    x = torch.arange(10, dtype=torch.float32, device=device)
    torch.library.opcheck(tilewright.compile(scale_program(T.dynamic("n")), out_idx=[1]).torch_op(), (x,))
    torch.library.opcheck(tilewright.jit(shifted).compile(n=10).torch_op(), (x, 1.5))
    torch.library.opcheck(tilewright.jit(increment).compile().torch_op(), (x,))


def test_a_tuned_function_is_tuned_while_the_graph_is_traced(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    quick = {"warmup": 0, "rep": 0, "isolate": False}
    configs = [{"tile": 32, "factor": 5.0}, {"tile": 64, "factor": 2.0, "pass_configs": {"tl.enable_fast_math": True}}]
    make = tilewright.autotune(configs, ref_prog=lambda x: x * 2, **quick)(tilewright.jit(scale_program, out_idx=[1]))
    shift, bump = (tilewright.autotune([{"tile": 32}], **quick)(tilewright.jit(each)) for each in (shifted, increment))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def model(x, amount):
        bump(x)
        return make(x.shape[0])(shift(x + 1, amount=amount))

    monkeypatch.setattr(supply, "_has_torch", lambda: device == "cuda")  # which decides where random inputs are
    for n, amount in [(6, 0.5), (6, 1.5), (70, 2.5)]:
        x = torch.zeros(n, device=device)
        assert model(x, amount).tolist() == [(2 + amount) * 2] * n and x.tolist() == [1] * n
