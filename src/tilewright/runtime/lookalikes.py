"""Recognises PyTorch tensors that look like those of an earlier call, in half the time that reading them takes.

PyTorch's guard compares the class, type, device, shape and strides of several tensors in one call. It is stricter than
a kernel is, so a miss decides nothing: the caller then reads the tensors itself. It has no rule of its own, and only
remembers tensors that have met the contract.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from tilewright.runtime import torch_names
from tilewright.runtime.arrays import row_major
from tilewright.runtime.generated import define

MISSES_BEFORE_LEARNING = 256


def _guard(torch: Any, tensors: Sequence[Any], sizes: list[Any], strides: list[Any]) -> Callable[..., bool] | None:
    try:
        guards = torch_names.private(torch, "_C._dynamo.guards.TensorGuards", None)
        return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    except (AttributeError, TypeError):  # it is gone, or has changed
        return None


def exact_test(torch: Any, tensors: Sequence[Any]) -> Callable[..., bool]:
    """Whether others differ from these only in their memory. It takes distinct tensors with shapes and addresses."""

    def looks(*tensors: Any) -> list[Any]:
        return [(type(t), t.dtype, t.device, t.shape, t.stride(), t.requires_grad, t.is_neg()) for t in tensors]

    known = looks(*tensors)
    sizes, strides = [list(tensor.shape) for tensor in tensors], [list(tensor.stride()) for tensor in tensors]
    return _guard(torch, tensors, sizes, strides) or (lambda *others: looks(*others) == known)


class Lookalikes:
    """Remembers the looks of tensors that a kernel has accepted, and not the tensors.

    The shape and strides count only for those at the indices `fixed`, and for those at `tall`, which are contiguous and
    may have any number of rows.
    """

    def __init__(self, torch: Any, tensors: Sequence[Any], fixed: Collection[int], tall: Collection[int] = ()) -> None:
        self._torch, self._fixed, self._tall = torch, fixed, tall
        self._learn(tensors)

    @staticmethod
    def test(tensors: Sequence[str], name: str = "lookalikes") -> str:
        """An expression that is true if it knows their looks, in a function that has this object as `name`."""
        nested = " or ".join(f"{tensor}.is_nested" for tensor in tensors)  # the guard aborts the process on one
        return f"(guard := {name}.guard) and not ({nested}) and guard({', '.join(tensors)})"

    def missed(self, *tensors: Any) -> bool:
        """Notes accepted tensors that the guard did not know, as when a program goes on in inference mode."""
        self._misses += 1
        if self._misses >= MISSES_BEFORE_LEARNING:
            self._learn(tensors)
        return True

    def _learn(self, tensors: Sequence[Any]) -> None:
        self._misses = 0
        self._classes = [type(tensor) for tensor in tensors]  # the guard does not keep them alive
        self.guard = self._guard_of(tensors)

    def _guard_of(self, tensors: Sequence[Any]) -> Callable[..., bool] | None:
        # Such a class may compute its shape in Python, and the guard cannot pass on an exception.
        if any(kind.__torch_dispatch__ is not self._torch.Tensor.__torch_dispatch__ for kind in self._classes):
            return None
        # With one row or none, strides that are not row-major count as contiguous, but they would not with more.
        if any(tensors[at].stride() != row_major(tensors[at].shape) for at in self._tall):
            return None
        # The guard refuses a tensor that is passed twice, as in work in place, so it sees each only once.
        firsts = [[id(other) for other in tensors].index(id(tensor)) for tensor in tensors]
        distinct = {at: tensors[at] for at in firsts}
        fixed, tall = ({firsts[at] for at in indices} for indices in (self._fixed, self._tall))
        sizes, strides = [], []
        for at, tensor in distinct.items():
            free = 0 if at in fixed else 1 if at in tall else tensor.ndim
            sizes.append([None] * free + list(tensor.shape[free:]))
            strides.append(list(tensor.stride()) if at in fixed | tall else [None] * tensor.ndim)
        guard = _guard(self._torch, list(distinct.values()), sizes, strides)
        if guard is None or len(distinct) == len(tensors):
            return guard
        tests = [f"a{at} is a{first}" for at, first in enumerate(firsts) if at != first]
        tests.append(f"guard({', '.join(f'a{at}' for at in distinct)})")
        header = ", ".join(f"a{at}" for at in range(len(tensors)))
        return define("guard_twice", header, [f"return {' and '.join(tests)}"], {"guard": guard})
