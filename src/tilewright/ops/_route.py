"""Chooses between launching directly and going through PyTorch's operators, which costs more time on the host."""

from __future__ import annotations

from typing import Any

from tilewright.diagnostics import ArgumentError
from tilewright.kernel import replay
from tilewright.kernel.torch_op import imported
from tilewright.ops import _launch
from tilewright.ops._arrays import is_torch, wants_gradient
from tilewright.runtime.torch_names import has_dispatch_mode, has_tangent


def run(name: str, *arguments: Any) -> Any:
    """Calls the function of this name in `_launch`, where autograd and PyTorch's tracers can see it if they need to."""
    if is_torch(arguments[0]):
        torch = imported("torch")
        watched = torch.compiler.is_compiling() or has_dispatch_mode(torch)
        if not watched and has_tangent(torch, arguments):  # PyTorch would take the result's tangent for zero
            fix = "use PyTorch's own operator here, or reverse mode"
            raise ArgumentError(
                f"{name}: an argument has a tangent, but the ops have no forward-mode derivative", fix=fix
            )
        if watched or wants_gradient(*arguments):
            from tilewright.ops import _operators

            if watched:
                return _operators.OPERATORS[name](*arguments)
            return replay.whole(_operators.FOR_AUTOGRAD[name], *arguments)
    return getattr(_launch, name)(*arguments)
