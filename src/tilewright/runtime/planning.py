"""Reads the signature off a program, and the plan off a lowered one."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace

from tilewright.diagnostics import InternalError, Position, ProgramError
from tilewright.ir import traverse
from tilewright.ir.arithmetic import ZERO, fits, product
from tilewright.ir.buffers import Buffer
from tilewright.ir.dtypes import INDEX, INT32, INT64, POINTER
from tilewright.ir.expr import Address, Const, Expr, Op, Sum, Var
from tilewright.ir.operators import OPERATORS
from tilewright.ir.program import SM_COUNT, Facts, Kernel, Program, TensorMap
from tilewright.ir.statements import For, If, Let, Stmt
from tilewright.nvidia.escapes import Assert
from tilewright.runtime import in_place, plan
from tilewright.runtime.formulas import exact


def symbols_of(program: Program) -> dict[Buffer | Var, str]:
    groups: dict[str, Iterable[Buffer | Var]]
    groups = {"p": program.params, "n": _own_sizes(program), "w": program.scratch, "c": program.counters}
    symbols = {item: f"{letter}{number}" for letter, items in groups.items() for number, item in enumerate(items)}
    return symbols | {size: symbols[namesake] for size, namesake in _namesakes(program).items()}


def _own_sizes(program: Program) -> list[Var]:
    namesakes = _namesakes(program)
    return [size for size in program.sizes if size not in namesakes]


def _namesakes(program: Program) -> dict[Var, Var]:
    """For each size that only outputs have, the one size of the inputs with the same name, which gives its value."""
    inputs = tuple(param for position, param in enumerate(program.params) if position not in program.outputs)
    given = replace(program, params=inputs).sizes
    alike = {n: [m for m in given if (m.name, m.high) == (n.name, n.high)] for n in program.sizes if n not in given}
    return {size: found[0] for size, found in alike.items() if len(found) == 1}


class _Translator:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._symbols = symbols_of(program) | {SM_COUNT: "sm_count"}

    def symbol(self, item: Buffer | Var) -> str:
        if item not in self._symbols:
            raise ProgramError(
                f"the value of {item.name} is not known when {self._program.name} is called",
                self._program.at,
                fix="make it a parameter, or use it in the shape or strides of a tensor parameter",
            )
        return self._symbols[item]

    def origins(self) -> list[plan.Step]:
        """An address space is passed to kernels as the address zero."""
        spaces = traverse.address_spaces(self._program)
        return [{"kind": "define", "value": 0, "symbol": self._define(space)} for space in spaces]

    def _define(self, var: Buffer | Var) -> str:
        return self._symbols.setdefault(var, f"v{len(self._symbols)}")

    def formula(self, expr: Expr) -> plan.Formula:
        if isinstance(expr, Const):
            return expr.value
        if isinstance(expr, Var):
            return self.symbol(expr)
        if isinstance(expr, Address) and expr.buffer.base is None and expr.buffer.offset(expr.args) is ZERO:
            return self.symbol(expr.buffer)
        operands = self.formulas(expr.args)
        if isinstance(expr, Sum):
            terms = [term if by == 1 else exact("mul", term, by) for term, by in zip(operands, expr.coefficients)]
            return functools.reduce(functools.partial(exact, "add"), terms + [expr.constant] * bool(expr.constant))
        if not isinstance(expr, Op):
            raise ProgramError(f"host code cannot read {expr}, which is in device memory", self._program.at)
        if expr.name in OPERATORS and not OPERATORS[expr.name].c:
            raise ProgramError(f"host code cannot compute {expr}", self._program.at, "move it into the kernel")
        last = expr.args[-1]
        between_integers = expr.name == "cast" and last.dtype.is_integer and expr.dtype.is_integer
        if between_integers and (expr.dtype is INDEX or fits(last, expr.dtype)):
            return operands[0]
        return [expr.name, str(expr.dtype), str(last.dtype), *operands]

    def formulas(self, exprs: Iterable[Expr]) -> list[plan.Formula]:
        return [self.formula(expr) for expr in exprs]

    def steps(self, block: Iterable[Stmt]) -> list[plan.Step]:
        return [self._step(stmt) for stmt in block]

    def _step(self, stmt: Stmt) -> plan.Step:
        match stmt:
            case Let():
                return {"kind": "define", "value": self.formula(stmt.value), "symbol": self._define(stmt.var)}
            case For():
                extent, symbol = self.formula(stmt.extent), self._define(stmt.var)
                return {"kind": "repeat", "symbol": symbol, "extent": extent, "body": self.steps(stmt.body)}
            case If():
                then, otherwise = self.steps(stmt.then), self.steps(stmt.otherwise)
                return plan.Branch(
                    kind="branch", condition=self.formula(stmt.condition), then=then, otherwise=otherwise
                )
            case Assert():
                condition = self.formula(stmt.condition)
                return {"kind": "require", "condition": condition, "message": stmt.message, "at": _place(stmt.at)}
            case Kernel():
                launch: plan.Launch = {
                    "kind": "launch",
                    "function": stmt.name,
                    "at": _place(stmt.at),
                    "grid": self.formulas(stmt.grid),
                    "threads": stmt.threads,
                    "shared_bytes": stmt.shared_bytes,
                    "cooperative": stmt.cooperative,
                    "arguments": [self._argument(argument) for argument in traverse.arguments(stmt)],
                }
                if stmt.cluster:
                    launch["cluster"] = list(stmt.cluster)
                if stmt.read_early is not None:
                    launch["programmatic"] = True
                if not stmt.is_early_in_graphs:
                    launch["ordinary_in_graphs"] = True
                if stmt.pool_bytes is not None:
                    launch["needed_shared_bytes"] = self.formula(stmt.pool_bytes)
                return launch
        raise InternalError(f"the host cannot run a {type(stmt).__name__}", stmt.at)

    def _argument(self, argument: Buffer | Var | TensorMap) -> plan.Argument:
        if isinstance(argument, Buffer) and argument.is_address_space:
            return {"kind": "value", "symbol": self.symbol(argument), "dtype": "uint64"}
        if isinstance(argument, Buffer):
            return {"kind": "pointer", "symbol": self.symbol(argument)}
        if isinstance(argument, Var):
            dtype = argument.dtype if argument.dtype is not INDEX else INT32 if fits(argument, INT32) else INT64
            return {"kind": "value", "symbol": self.symbol(argument), "dtype": str(dtype)}
        return {
            "kind": "map",
            "symbol": self.symbol(argument.tensor.root),
            "offset_bytes": argument.tensor.offset_bytes,
            "dtype": str(argument.tensor.dtype),
            "extents": self.formulas(argument.extents),
            "strides_bytes": self.formulas(argument.strides_bytes),
            "box": list(argument.box),
            "swizzle_bytes": argument.swizzle_bytes,
        }


def _place(at: Position | None) -> tuple[str, int] | None:
    return (at.file, at.line) if at else None


def _variables(exprs: Iterable[Expr]) -> set[Var]:
    return {var for expr in exprs for var in expr.variables}


def signature_of(program: Program) -> plan.Signature:
    translator, effects = _Translator(program), traverse.effects(*program.body)
    mentioned = traverse.buffers_in(program.body)
    touched = {buffer.root for buffer in mentioned}
    allocated = [*program.scratch, *(program.params[position] for position in program.outputs)]
    needed = [buffer for buffer in (*mentioned, *touched, *allocated) if isinstance(buffer, Buffer)]
    used = effects.uses | _variables(entry for buffer in needed for entry in (*buffer.shape, *buffer.strides))
    pitched = _variables(entry for tensor in program.tensors for entry in (*tensor.shape[1:], *tensor.strides))
    namesakes = _namesakes(program)
    used, pitches = (frozenset(namesakes.get(var, var) for var in found) for found in (used, pitched))

    def describe(param: Buffer | Var) -> plan.Tensor | plan.Scalar:
        if isinstance(param, Var):
            return plan.Scalar(kind="scalar", name=param.name, dtype=str(param.dtype), low=param.low, high=param.high)
        tensor: plan.Tensor = {
            "kind": "tensor",
            "name": param.name,
            "dtype": str(param.dtype),
            "shape": translator.formulas(param.shape),
            "strides": None if param.declared_strides is None else translator.formulas(param.declared_strides),
            "touched": param in touched,
            "written": param in effects.writes or (param, "written") in program.marks,
        }
        if marks := [mark for marked, mark in program.marks if marked is param]:
            tensor["marks"] = list(marks)
        if tensor["touched"] and not tensor["written"]:
            tensor["in_place"] = in_place.targets(program, param)
        return tensor

    sizes = [
        plan.Size(name=n.name, low=n.low, high=n.high, divisor=n.divisor, used=n in used, pitch=n in pitches)
        for n in _own_sizes(program)
    ]
    params = [describe(param) for param in program.params]
    signature = plan.Signature(
        name=program.name, at=_place(program.at), params=params, sizes=sizes, outputs=list(program.outputs)
    )
    if follows_addresses(program):
        signature["follows_addresses"] = True
    return signature


def follows_addresses(program: Program) -> bool:
    """Whether some pointer is not simply the start of one of its tensors."""
    named = [let for let in traverse.find(program.body, Let) if let.var.dtype is POINTER]
    return bool(traverse.address_spaces(program)) and not all(isinstance(let.value, Address) for let in named)


def plan_of(lowered: Program) -> plan.Plan:
    translator = _Translator(lowered)
    return {
        "scratch_bytes": translator.formulas((product(b.shape) * b.dtype.bits + 7) // 8 for b in lowered.scratch),
        "counter_bytes": [buffer.size_bytes for buffer in lowered.counters],
        "steps": translator.origins() + translator.steps(lowered.body),
    }


def facts_of(program: Program, guards: plan.Guards) -> Facts:
    aligned = (param for position in guards.aligned if isinstance(param := program.params[position], Buffer))
    divisors = dict(zip(_own_sizes(program), guards.divisors))
    divisors |= {size: divisors[namesake] for size, namesake in _namesakes(program).items()}
    return Facts(frozenset(aligned), frozenset(pair for pair in divisors.items() if pair[1]))
