"""The tensor memory accelerator: one thread moves a whole box. Coordinates go innermost first."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir.buffers import Buffer
from tilewright.ir.expr import Address, Expr
from tilewright.ir.program import TensorMap
from tilewright.isa.base import Instruction, Operand, Writer, ptx, wide, word


@dataclass(frozen=True, eq=False, repr=False)
class _TensorCopy(Instruction):
    tensor_map: TensorMap
    coordinates: tuple[Expr, ...]
    box: Address
    """In shared memory, before swizzling."""

    @property
    def tensor(self) -> Buffer:
        return self.tensor_map.tensor

    def _operands(self, out: Writer) -> tuple[str, list[Operand]]:
        coordinates = [word(f"c{axis}", out.expr(value)) for axis, value in enumerate(self.coordinates)]
        place = f"[$map, {{{', '.join(f'${coordinate.name}' for coordinate in coordinates)}}}]"
        tensor_map = wide("map", f"&{out.tensor_map(self.tensor_map)}")
        return place, [word("box", out.shared_address(self.box)), tensor_map, *coordinates]


@dataclass(frozen=True, eq=False, repr=False)
class TensorLoad(_TensorCopy):
    """Starts to load a box, with zeros beyond the tensor's edges. Its bytes count on `barrier` as they land."""

    barrier: Address

    reads = ("tensor",)
    writes = ("box",)

    def cuda(self, out: Writer) -> str:
        rank, (place, operands) = len(self.coordinates), self._operands(out)
        text = (
            f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes [$box], {place}, [$bar];"
        )
        return ptx(out, f"tma_load_{rank}d", text, *operands, word("bar", out.shared_address(self.barrier)))


@dataclass(frozen=True, eq=False, repr=False)
class TensorStore(_TensorCopy):
    """Starts to store or to `add` a box, dropping what lies beyond the tensor's edges. No coordinate is negative."""

    add: bool = False

    reads = ("box",)
    writes = ("tensor",)

    def cuda(self, out: Writer) -> str:
        rank, (place, operands) = len(self.coordinates), self._operands(out)
        text = f"cp{'.reduce' * self.add}.async.bulk.tensor.{rank}d.global.shared::cta{'.add' * self.add}.bulk_group"
        return ptx(out, f"tma_{'add' if self.add else 'store'}_{rank}d", f"{text} {place}, [$box];", *operands)


@dataclass(frozen=True, eq=False, repr=False)
class BulkCommit(Instruction):
    """Closes this thread's group of `TensorStore`s."""

    def cuda(self, out: Writer) -> str:
        return ptx(out, "tma_store_commit", "cp.async.bulk.commit_group;")


@dataclass(frozen=True, eq=False, repr=False)
class BulkWait(Instruction):
    """Waits until all but this thread's newest `pending` groups have read their boxes, or have `written` them too."""

    pending: int
    written: bool = False

    def cuda(self, out: Writer) -> str:
        name = f"tma_store_wait_{'written' if self.written else 'read'}_{self.pending}"
        return ptx(out, name, f"cp.async.bulk.wait_group{'' if self.written else '.read'} {self.pending};")


@dataclass(frozen=True, eq=False, repr=False)
class PrefetchMap(Instruction):
    tensor_map: TensorMap

    def cuda(self, out: Writer) -> str:
        tensor_map = wide("map", f"&{out.tensor_map(self.tensor_map)}")
        return ptx(out, "tma_prefetch", "prefetch.tensormap [$map];", tensor_map)


@dataclass(frozen=True, eq=False, repr=False)
class ProxyFence(Instruction):
    """Orders this thread's ordinary writes to shared memory before TMA and `wgmma` operations that follow them."""

    def cuda(self, out: Writer) -> str:
        return ptx(out, "proxy_fence", "fence.proxy.async.shared::cta;")
