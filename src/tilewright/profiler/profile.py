"""The object that `kernel.get_profiler()` returns."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.diagnostics import ArgumentError
from tilewright.ir.expr import Var
from tilewright.ir.program import Program
from tilewright.profiler import supply, timing
from tilewright.profiler.compare import MismatchError, torch_assert_close
from tilewright.profiler.supply import TensorSupplyType
from tilewright.runtime import plan, planning
from tilewright.runtime.params import KernelParam


class Profiler:
    """Runs a kernel on inputs that it makes up from the kernel's parameters, unless it is given some."""

    def __init__(self, func: Callable[..., Any], program: Program, supply_type: TensorSupplyType) -> None:
        self.func, self.supply_type = func, supply.supply_type_of(supply_type)
        self._params = [param for at, param in enumerate(program.params) if at not in program.outputs]
        signature = planning.signature_of(program)
        tensors = plan.tensors(signature)
        self._written = [at in tensors and tensors[at]["written"] for at in plan.inputs(signature)]

    def _get_inputs(self, dynamic_symbolic_constraints: Mapping[str, int] | None = None) -> list[Any]:
        sizes = dynamic_symbolic_constraints or {}
        for param in self._params:
            if isinstance(param, Var) and param.name not in sizes:
                fix = f"pass the inputs yourself, or dynamic_symbolic_constraints={{{param.name!r}: ...}}"
                raise ArgumentError(f"cannot make up a value for the scalar {param.name}", fix=fix)
        return [
            sizes[param.name] if isinstance(param, Var) else supply.make(KernelParam.of(param), self.supply_type, sizes)
            for param in self._params
        ]

    def _expendable(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs, with copies in place of those that the kernel writes."""
        changed = {at for at, written in enumerate(self._written) if written}
        return [supply.copy_of(value) if at in changed else value for at, value in enumerate(inputs)]

    def _results(self, function: Callable[..., Any], inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """What the function returns, and what it leaves in the inputs that the kernel writes."""
        returned = supply.as_list(function(*(mine := self._expendable(inputs))))
        return returned, [value for value, written in zip(mine, self._written) if written]

    def _both(self, reference: Callable[..., Any], inputs: Sequence[Any] | None) -> tuple[list[Any], list[Any]]:
        inputs = self._get_inputs() if inputs is None else supply.as_list(inputs)
        (got, got_in_place), (want, want_in_place) = self._results(self.func, inputs), self._results(reference, inputs)
        return got or got_in_place, want if got or want else want_in_place

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        atol: float = 0.01,
        rtol: float = 0.01,
        max_mismatched_ratio: float = 0.01,
    ) -> None:
        """Compares the outputs with the reference's; if there are none, the tensors that the kernel writes."""
        got, want = self._both(reference_program, input_tensors)
        if len(got) != len(want) or not got:
            raise MismatchError(f"cannot compare the kernel's {len(got)} results with the reference's {len(want)}")
        for number, (ours, theirs) in enumerate(zip(got, want)):
            if theirs is not None:
                names: dict[str, Any] = {"base_name": f"the kernel's result {number}", "ref_name": "the reference's"}
                torch_assert_close(ours, theirs, rtol, atol, max_mismatched_ratio, **names)

    def manual_assert_close(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None,
        manual_check_prog: Callable[[list[Any], list[Any]], Any],
    ) -> None:
        """Leaves the comparison of the kernel's and the reference's lists of results to `manual_check_prog`."""
        manual_check_prog(*self._both(reference_program, input_tensors))

    def assert_consistent(self, repeat: int = 10) -> None:
        """Runs the kernel several times on the same inputs; results that vary point to a race."""
        inputs = self._get_inputs()
        first = list(itertools.chain(*self._results(self.func, inputs)))
        for run in range(repeat):
            for again, before in zip(itertools.chain(*self._results(self.func, inputs)), first):
                torch_assert_close(again, before, 1e-5, 1e-8, 0, base_name=f"run {run + 2}", ref_name="run 1")

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return (func or self.func)(*self._get_inputs())

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[Any] | None = None,
        backend: str = "event",
        quantiles: Sequence[float] | None = None,
        return_mode: str = "mean",
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
    ) -> Any:
        """Times the kernel, or `func` on the kernel's inputs, as `tilewright.profiler.do_bench` does."""
        sizes = dynamic_symbolic_constraints
        inputs = self._get_inputs(sizes) if input_tensors is None else supply.as_list(input_tensors)
        function = self.func if func is None else func
        return timing.do_bench(
            lambda: function(*inputs), warmup, rep, n_warmup, n_repeat, quantiles, True, backend, return_mode
        )

    def __call__(self, *args: Any) -> Any:
        return self.func(*args)
