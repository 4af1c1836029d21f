"""Prints expressions. An index is computed in 32 bits where its range allows, and otherwise in 64."""

from __future__ import annotations

from math import prod

from tilewright.cuda.architecture import Architecture
from tilewright.ir.arithmetic import fits, maximum, minimum, nodes
from tilewright.ir.buffers import Buffer, is_always_safe
from tilewright.ir.dtypes import BOOL, FLOAT32, FLOAT64, INDEX, INT16, INT32, INT64, POINTER, DType
from tilewright.ir.expr import Address, Const, Element, Expr, Intrinsic, Load, Op, Sum, Var
from tilewright.ir.operators import COMPARISONS, DIVISIONS, SYMBOLS
from tilewright.ir.printer import Names
from tilewright.ir.program import TensorMap
from tilewright.ir.sums import join, linear, split
from tilewright.nvidia import scalar
from tilewright.nvidia.base import Writer
from tilewright.nvidia.codegen.names import RESERVED, identifier
from tilewright.nvidia.moves import read_only_load
from tilewright.nvidia.scalar import stored_type

_INTEGERS = {4: "char", 8: "char", 16: "short", 32: "int", 64: "long long"}
_MANY_TESTS = 8


def bare(text: str) -> str:
    """The text without parentheses around all of it."""
    depth = 0
    for position, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:-1] if position == len(text) - 1 and position else text
    return text


class Helpers:
    """The definitions that a unit's kernels need, each once and before its first use."""

    def __init__(self, has_cutlass: bool = False) -> None:
        self.has_cutlass = has_cutlass
        self.types: dict[str, str] = {}
        self.definitions: dict[str, str] = {}
        self._names = Names()

    def function(self, name: str, definition: str) -> str:
        unique = self._names.of(definition, name)
        self.definitions.setdefault(unique, definition.replace("$NAME", unique))
        return f"tw::{unique}"


class ExpressionWriter(Writer):
    def __init__(
        self, arch: Architecture, helpers: Helpers, taken: frozenset[str], has_mbarriers: bool = False
    ) -> None:
        self.arch, self.helpers, self._taken, self.has_mbarriers = arch, helpers, taken, has_mbarriers
        self.has_cutlass = helpers.has_cutlass
        self._names = Names(RESERVED)
        self.escaping: frozenset[Buffer] = frozenset()
        self.unrolled: set[Var] = set()
        """Indices of unrolled loops. Their terms go last, where they fold into constants beside a common rest."""

    def name(self, symbol: Var | Buffer | TensorMap) -> str:
        wanted = f"{symbol.tensor.name}_map" if isinstance(symbol, TensorMap) else symbol.name
        return self._names.of(symbol, identifier(wanted, self._taken))

    def tensor_map(self, tensor_map: TensorMap) -> str:
        self.helpers.types["TensorMap"] = "struct alignas(64) TensorMap { unsigned long long opaque[16]; };"
        return self.name(tensor_map)

    def helper(self, name: str, definition: str) -> str:
        return self.helpers.function(name, definition)

    def type(self, dtype: DType) -> str:
        if name := scalar.NARROW_FLOATS.get(dtype):
            self.helpers.types[name] = f"enum class {name} : unsigned {_INTEGERS[dtype.bits]} {{}};"
            return name
        if dtype.is_integer:
            sign = "unsigned " if dtype.kind == "uint" else "signed " * (dtype.bits <= 8)
            return f"{sign}{_INTEGERS[dtype.bits]}".replace("unsigned int", "unsigned")
        return {BOOL: "bool", FLOAT32: "float", FLOAT64: "double", POINTER: "void*"}[dtype]

    def define(self, var: Var | None, value: str) -> str:
        return f"{value};" if var is None else f"const {self.type(stored_type(var))} {self.name(var)} = {value};"

    def array(self, buffer: Buffer) -> str:
        """A view that only flattens its base goes by the base's name."""
        root = buffer.root
        return self.name(root if buffer.dtype is root.dtype and not buffer.offset_bytes else buffer)

    def pointer(self, element: Element) -> str:
        return f"&{self._element(element)}"

    def _element(self, element: Element) -> str:
        return self.array(element.buffer) + "".join(f"[{self.expr(index)}]" for index in element.args)

    def _byte(self, element: Element) -> Expr:
        return element.args[0] * element.buffer.dtype.bytes + element.buffer.offset_bytes

    def shared_address(self, element: Element) -> str:
        return self._past("shared_base", self._byte(element))

    def descriptor(self, element: Element) -> str:
        return self._past("descriptor_base", self._byte(element) // 16)

    def _past(self, base: str, offset: Expr) -> str:
        return f"{base} + {self.expr(offset) if isinstance(offset, Sum) else self.operand(offset)}"

    def expr(self, expr: Expr) -> str:
        return bare(self.operand(expr))

    def operand(self, expr: Expr) -> str:
        if isinstance(expr, Var):
            return self.name(expr)
        if isinstance(expr, Const):
            return scalar.constant(self, expr.value, stored_type(expr))
        if isinstance(expr, Load) and expr.buffer.root in self.escaping:
            return read_only_load(self, expr, self.type(expr.dtype), expr.dtype.bytes)
        if isinstance(expr, Element):
            return f"({self.pointer(expr)})" if isinstance(expr, Address) else self._element(expr)
        if isinstance(expr, Sum):
            return self._sum(expr)
        if isinstance(expr, Intrinsic):
            return str(expr.function.cuda(self, expr, [self.expr(arg) for arg in expr.args]))
        assert isinstance(expr, Op)
        if expr.name == "cast" and INDEX in (expr.dtype, expr.args[0].dtype):
            return scalar.cast(self, self.operand(expr.args[0]), expr.args[0], stored_type(expr))
        if expr.name == "select" and expr.dtype is not INDEX:
            return scalar.operator(self, expr, [self.test(expr.args[0]), *map(self.operand, expr.args[1:])])
        if expr.args[-1].dtype is INDEX:
            return self._comparison(expr) if expr.name in COMPARISONS else self._index_operator(expr)
        return scalar.operator(self, expr, [self.operand(arg) for arg in expr.args])

    def test(self, test: Expr) -> str:
        """Where its sides are cheap and safe, `&&` is `&`: NVRTC may keep a branch for each part of each test."""
        if isinstance(test, Op) and test.name in ("and", "or", "not") and is_always_safe(test) and not _divides(test):
            sides = list(map(self.test, test.args))
            return f"(!{sides[0]})" if test.name == "not" else f"({f' {SYMBOLS[test.name]} '.join(sides)})"
        return self.operand(test)

    def _as(self, expr: Expr, dtype: DType) -> str:
        return scalar.convert(self, self.operand(expr), stored_type(expr), dtype)

    def _is_unrolled(self, atom: Expr) -> bool:
        return atom.variables <= self.unrolled and not atom.buffers

    def _sum(self, total: Sum) -> str:
        def order(term: tuple[Expr, int]) -> tuple[int, ...]:
            atom, scale = term
            return self._is_unrolled(atom), not self.unrolled.isdisjoint(atom.variables), scale < 0, -abs(scale)

        terms = sorted(zip(total.args, total.coefficients), key=order)
        reach = abs(total.constant) + sum(abs(scale) * max(-atom.low, atom.high) for atom, scale in terms)
        if reach > INT64.largest:
            return scalar.convert(self, self._unsigned_sum(terms, total.constant), INT64, stored_type(total))
        text, low, high, wide = "", 0, 0, False
        for atom, scale in (*terms, *[(Const(1), total.constant)] * bool(total.constant)):
            ends = sorted((atom.low * scale, atom.high * scale))
            low, high = low + ends[0], high + ends[1]
            needs_width = abs(scale) > 1 and max(-ends[0], ends[1], abs(scale)) > INT32.largest
            overflows = low < INT32.smallest or high > INT32.largest
            factor = f"{abs(scale)}{'ll' * (needs_width or (overflows and not wide))}"
            if isinstance(atom, Const):
                term = factor
            elif abs(scale) == 1:
                term = self._as(atom, INT64) if overflows and not wide else self.operand(atom)
            elif scale < 0 and not text and atom.low == INT32.smallest:  # whose negation would overflow
                term = f"({self.operand(atom)} * {factor})"
            else:
                term = f"{self.operand(atom)} * {factor}"
            wide = wide or needs_width or overflows or stored_type(atom) is INT64
            text += f" {'-' if scale < 0 else '+'} {term}" if text else f"{'-' * (scale < 0)}{term}"
        return f"(int)({text})" if wide and stored_type(total) is INT32 else f"({text})"

    def _unsigned_sum(self, terms: list[tuple[Expr, int]], constant: int) -> str:
        """For a sum whose range passes 64 bits, since signed overflow is undefined."""
        parts = [(f"{self.operand(atom)} * {abs(scale) % 2**64}ull", scale) for atom, scale in terms]
        parts += [(f"{abs(constant) % 2**64}ull", constant)] * bool(constant)
        text = "".join(f" {'-' if scale < 0 else '+'} {term}" for term, scale in parts)
        return f"(long long)({text.removeprefix(' + ').lstrip()})"

    def _comparison(self, test: Op) -> str:
        a, b = test.args
        terms, constant = split(a - b)
        fixed = {atom: scale for atom, scale in terms.items() if self._is_unrolled(atom)}
        # An int32 that differs from test to test stands alone, if that keeps the other side to 32 bits as well.
        for atom, scale in () if fits(a - b, INT32) else terms.items():
            is_lone = abs(scale) == 1 and fits(atom, INT32) and not self.unrolled.isdisjoint(atom.variables)
            if is_lone and fits(rest := atom - (a - b) * scale, INT32):
                a, b = (atom, rest) if scale == 1 else (rest, atom)
                return f"({self.operand(a)} {SYMBOLS[test.name]} {self.operand(b)})"
        if fixed and fits(a - b, INT64):
            a = join(fixed, constant)
            b = linear(*((atom, -scale) for atom, scale in terms.items() if atom not in fixed))
            if not fits(b, INT32) and fits(a, INT16) and prod(var.high + 1 for var in a.variables) >= _MANY_TESTS:
                b = maximum(minimum(b, a.high + 1), a.low - 1)  # each test is then one instruction, and not two
        return f"({self.operand(a)} {SYMBOLS[test.name]} {self.operand(b)})"

    def _index_operator(self, op: Op) -> str:
        values = op.args[-2:] if op.name == "select" else op.args
        width = INT32 if all(fits(value, INT32) for value in (op, *values)) else INT64
        operands = [self._as(value, width) for value in values]
        if op.name == "select":
            text = f"({self.operand(op.args[0])} ? {operands[0]} : {operands[1]})"
        elif op.name in ("floordiv", "floormod"):
            text = self._division(op, width, operands)
        elif op.name in ("min", "max", "abs"):
            text = f"{op.name}({', '.join(map(bare, operands))})"
        elif op.name == "mul" and not fits(op, INT64):
            text = f"(long long)((unsigned long long){operands[0]} * {operands[1]})"
        else:
            text = f"({operands[0]} {({'mul': '*', 'xor': '^'})[op.name]} {operands[1]})"
        return scalar.convert(self, text, width, stored_type(op))

    def _division(self, op: Op, width: DType, operands: list[str]) -> str:
        by = op.args[1]
        if isinstance(by, Const) and by.value > 0 and by.value & (by.value - 1) == 0:
            return (
                f"({operands[0]} >> {by.value.bit_length() - 1})"
                if op.name == "floordiv"
                else f"({operands[0]} & {by.value - 1})"
            )
        return scalar.division(self, op, width, operands)


def _divides(test: Op) -> bool:
    """Whether its last side has a division of 64-bit data, which is slow for just the values that tests keep out."""
    divisions = (node for node in nodes(test.args[-1]) if isinstance(node, Op) and node.name in DIVISIONS)
    return any(d.dtype is not INDEX and d.dtype.bits == 64 and not isinstance(d.args[1], Const) for d in divisions)
