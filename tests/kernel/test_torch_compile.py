import pytest

import tilewright
import tilewright.language as T
from tests.support.small_kernels import increment, scale_program, shifted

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
