"""Runs Python statements. Those that depend on run-time values become statements of the IR."""

from __future__ import annotations

import ast
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ContextDecorator, ExitStack, contextmanager
from types import FunctionType
from typing import Any

from tilewright.diagnostics import ProgramError, TilewrightError, warn
from tilewright.ir.arithmetic import FALSE, TRUE, negate
from tilewright.ir.expr import Load
from tilewright.ir.statements import Break, Continue, If, Loop
from tilewright.ir.traverse import contains
from tilewright.language.buffers.tensors import Element, Tile, Variable, store
from tilewright.language.builder import OWN_FILES, Builder, OpenBlock, current, error
from tilewright.language.control import branches, loops
from tilewright.language.control.debugging import device_assert
from tilewright.language.threads.external import evaluate
from tilewright.language.tracing.cells import ABSENT
from tilewright.language.tracing.expressions import OPERATORS, Evaluator, current_value, names_in
from tilewright.language.tracing.names import Names, by_value
from tilewright.language.values.scalars import Scalar, to_condition
from tilewright.nvidia.sync import ThreadExit

DEEPEST_CALLS = 60


class _Leave(BaseException):
    """Compile-time control flow."""


class _Return(_Leave):
    pass


class _Break(_Leave):
    pass


class _Continue(_Leave):
    pass


class Tracer(Evaluator):
    """Runs one call of a function."""

    def __init__(self, builder: Builder, names: Names) -> None:
        super().__init__(builder, names)
        self.entry = builder.block
        self.static_loop: OpenBlock | None = None
        """The block that holds the innermost loop, if that loop is being expanded at compile time."""
        self.tail: ast.stmt | None = None
        """The last statement of the innermost `with`."""
        self.on_annotation: Callable[[str, ast.expr], None] | None = None

    def run(self, body: Sequence[ast.stmt]) -> Any:
        try:
            self.block(body)
        except _Return as leaving:
            return leaving.args[0]
        return None

    def block(self, body: Sequence[ast.stmt]) -> None:
        for node in body:
            self.builder.node = node
            self.visit(node)
            self.builder.end_label()

    def _Pass(self, node: ast.Pass) -> None:
        pass

    def _Expr(self, node: ast.Expr) -> None:
        clock = self.builder.clock
        evaluate(value := self.visit(node.value))
        if self.builder.clock == clock and (fix := _how_to_use(value)):
            self.builder.node = node
            warn("this statement does nothing", self.builder.at, fix)

    def assign(self, target: ast.expr, value: Any, afresh: bool = False) -> None:
        if isinstance(target, ast.Name):
            self.builder.node = target
            (self.names.bind if afresh else self.names.assign)(target.id, value)
        elif isinstance(target, ast.Subscript):
            owner, key = self.visit(target.value), self.visit(target.slice)
            self.builder.node = target
            self._set_item(owner, key, value)
        elif isinstance(target, ast.Attribute):
            owner = self.visit(target.value)
            self.builder.node = target
            self.objects.set_attribute(owner, self.names.mangled(target.attr), value)
        else:
            assert isinstance(target, ast.Tuple | ast.List)
            self.builder.node = target
            value = self.objects.iterated(value)
            for part, item in zip(target.elts, _unpack(target.elts, value if afresh else map(current_value, value))):
                if isinstance(part, ast.Starred):
                    part, item = part.value, self.objects.made(item)
                self.assign(part, item, afresh)

    def _set_item(self, owner: Any, key: Any, value: Any) -> None:
        if isinstance(owner, list | tuple) and isinstance(key, int) and isinstance(owner[key], Variable):
            store(self.objects.item(owner, key)._place(), value)
        else:
            self.objects.set_item(owner, key, value)

    def _Assign(self, node: ast.Assign) -> None:
        value = self.named(node.value, node.targets[0])
        for target in node.targets:
            self.assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, self.named(node.value, node.target))
        elif self.on_annotation and isinstance(node.target, ast.Name):
            self.on_annotation(node.target.id, node.annotation)

    def _AugAssign(self, node: ast.AugAssign) -> None:
        target, combine = node.target, getattr(operator, f"i{OPERATORS[type(node.op)]}")

        def updated(old: Any) -> Any:
            old, change = current_value(old), self.visit(node.value)
            self.builder.node = node
            return self.operate(combine, old, change)

        owner: Any = None
        if isinstance(target, ast.Subscript):
            owner, key = self.visit(target.value), self.visit(target.slice)
            self.builder.node = target
            old = self.objects.item(owner, key)
        elif isinstance(target, ast.Attribute):
            owner = self.visit(target.value)
            self.builder.node = target
            old = self.objects.attribute(owner, self.names.mangled(target.attr))
        else:
            old = self.visit(target)
        new = updated(old)
        if isinstance(old, Variable) or (isinstance(old, Element) and isinstance(owner, Tile)):
            store(old._place(), new)
        elif isinstance(target, ast.Subscript):
            self.objects.set_item(owner, key, new)
        elif isinstance(target, ast.Attribute):
            self.objects.set_attribute(owner, self.names.mangled(target.attr), new)
        else:
            self.assign(target, new)

    def _If(self, node: ast.If) -> None:
        chain = branches.Chain(self.builder)
        while True:  # `elif` nests in the tree, and would overflow the stack
            test = self.tested(node.test)
            self.builder.node = node.test
            condition = to_condition(test)
            if condition is not TRUE and condition is not FALSE:
                with chain.case(condition):
                    self.block(node.body)
            rest = node.body if condition is TRUE else node.orelse
            if condition is TRUE or len(rest) != 1 or not isinstance(rest[0], ast.If):
                break
            node = rest[0]
        self.block(rest)
        chain.finish()

    @contextmanager
    def _looping(self, node: ast.For | ast.While, static: bool) -> Iterator[None]:
        if node.orelse:
            self.builder.node = node
            raise error("a loop in a kernel cannot have an `else`")
        outer, self.static_loop = self.static_loop, self.builder.block if static else None
        self.builder.expanding += static
        try:
            yield
        finally:
            self.static_loop = outer
            self.builder.expanding -= static

    def _For(self, node: ast.For) -> None:
        if isinstance(node.iter, ast.Call):
            function = self.visit(node.iter.func)
            items = self._Call(node.iter, function=loops.serial if function is range else function)
        else:
            items = self.visit(node.iter)
        self.builder.node = node.iter
        if isinstance(items, loops.RunTimeLoop):
            with self._looping(node, static=False), ExitStack() as stack:
                self._enter(stack, items, node.target)
                self.block(node.body)
            return
        with self._looping(node, static=True):
            for item in self.objects.iterated(items):
                self.assign(node.target, item, afresh=True)
                try:
                    self.block(node.body)
                except _Break:
                    break
                except _Continue:
                    continue

    def _While(self, node: ast.While) -> None:
        builder, at = self.builder, self.builder.at
        with self._looping(node, static=False), builder.nested("loop") as loop:
            condition = to_condition(self.tested(node.test))
            loop.left_early = True
            if condition is not TRUE:
                builder.emit(If(negate(condition), (Break(at=at),), at=at))
            if condition is not FALSE:
                self.block(node.body)
        if condition is TRUE and not contains(loop.body, Break, ThreadExit):
            builder.node = node.test
            raise error(
                "this condition is true at compile time, so the loop would never end",
                "keep the counter in a T.alloc_var, or use a `for` loop",
            )
        if condition is not FALSE or len(loop.body) > 1:
            builder.emit(Loop(loop.body, at=at))

    def _Break(self, node: ast.Break) -> None:
        self._leave_iteration("break", _Break)
        loops.loop_break()

    def _Continue(self, node: ast.Continue) -> None:
        self._leave_iteration("continue", _Continue)
        self.builder.emit(Continue(at=self.builder.at))

    def _leave_iteration(self, word: str, signal: type[_Leave]) -> None:
        if self.static_loop is self.builder.block:
            raise signal
        if self.static_loop:
            raise error(
                f"`{word}` under a run-time condition cannot leave a loop that is expanded at compile time",
                "loop with `range` or T.serial, or put the rest of the body under an `if`",
            )

    def _enter(self, stack: ExitStack, manager: Any, target: ast.expr | None) -> None:
        self.builder.hint = names_in(target)
        value = stack.enter_context(manager)
        self.builder.hint = ()
        if target is not None:
            unpacks = isinstance(target, ast.Tuple | ast.List) and isinstance(value, Scalar)
            self.assign(target, (value,) if unpacks else value, afresh=True)

    def _With(self, node: ast.With) -> None:
        leaving, outer_tail = None, self.tail
        with ExitStack() as stack:
            for item in node.items:
                self._enter(stack, self.visit(item.context_expr), item.optional_vars)
            self.tail = node.body[-1]
            try:
                self.block(node.body)
            except _Leave as signal:  # the blocks close as usual
                leaving = signal
        self.tail = outer_tail
        if leaving:
            raise leaving

    def _Return(self, node: ast.Return) -> None:
        block = self.builder.block
        if block is not self.entry and not (
            block.kind == "kernel" and block.parent is self.entry and node is self.tail
        ):
            raise error(
                "`return` cannot leave a kernel, or a run-time loop or branch",
                "put the rest under `else`, or end the thread with T.thread_return()",
            )
        raise _Return(node.value and self.visit(node.value))

    def _Assert(self, node: ast.Assert) -> None:
        test = self.tested(node.test)
        if branches.is_run_time(test) or (isinstance(test, Scalar) and self.builder.block.in_branch):
            message = str(self.visit(node.msg)) if node.msg else ast.unparse(node.test)
            self.builder.node = node
            device_assert(test, message)
        elif not test:
            message = self.visit(node.msg) if node.msg else ast.unparse(node.test)
            self.builder.node = node
            raise AssertionError(message)

    def _Raise(self, node: ast.Raise) -> None:
        exception = self.visit(node.exc) if node.exc else RuntimeError("no exception to raise again")
        self.builder.node = node
        raise exception

    def _Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Name):
                self.names.bind(target.id, ABSENT)
            elif isinstance(target, ast.Subscript):
                self.objects.call(operator.delitem, (self.visit(target.value), self.visit(target.slice)))
            else:
                raise error("only names and items can be deleted in a kernel")

    def _Nonlocal(self, node: ast.Nonlocal) -> None:
        if not isinstance(self.names.outer, Names):
            raise error("`nonlocal` can only name a variable of the kernel", "pass a variable to a macro as a T.Ref")
        self.names.nonlocals.update(node.names)

    def _Import(self, node: ast.Import | ast.ImportFrom) -> None:
        imported: dict[str, Any] = {}
        exec(compile(ast.Module([node], []), self.builder.file, "exec"), self.names.function.__globals__, imported)
        for name, value in imported.items():
            self.names.bind(name, value)

    _ImportFrom = _Import

    def _FunctionDef(self, node: ast.FunctionDef) -> None:
        function: Any = InlineFunction(node, self.names, self._signature(node.args))
        for decorator in reversed(node.decorator_list):
            function = self.visit(decorator)(function)
        self.names.bind(node.name, function)

    def _Lambda(self, node: ast.Lambda) -> InlineFunction:
        return InlineFunction(node, self.names, self._signature(node.args))

    def _signature(self, args: ast.arguments) -> inspect.Signature:
        kind = inspect.Parameter
        positional = [(arg, kind.POSITIONAL_ONLY) for arg in args.posonlyargs]
        listed: list[tuple[Any, Any]] = [*positional, *((arg, kind.POSITIONAL_OR_KEYWORD) for arg in args.args)]
        defaults: dict[Any, Any] = dict(zip((arg for arg, _ in reversed(listed)), reversed(args.defaults)))
        defaults.update(zip(args.kwonlyargs, args.kw_defaults))
        listed += [(args.vararg, kind.VAR_POSITIONAL), *((arg, kind.KEYWORD_ONLY) for arg in args.kwonlyargs)]
        return inspect.Signature(
            [
                kind(arg.arg, role, default=self.visit(defaults[arg]) if defaults.get(arg) else kind.empty)
                for arg, role in (*listed, (args.kwarg, kind.VAR_KEYWORD))
                if arg
            ]
        )


def _how_to_use(value: Any) -> str | None:
    """For a value that is pointless as a statement of its own."""
    if isinstance(value, loops.RunTimeLoop):
        return "a loop goes after `for ... in`"
    if branches.is_run_time(value):
        return "its value is dropped; assign it with `=`"
    if isinstance(value, FunctionType | InlineFunction):
        return "call it, with `()`"
    return "it opens a block after `with`" if isinstance(value, ContextDecorator) else None


def _unpack(targets: Sequence[ast.expr], values: Any) -> list[Any]:
    items = list(values)
    star = next((position for position, target in enumerate(targets) if isinstance(target, ast.Starred)), None)
    if star is not None and len(items) >= len(targets) - 1:
        end = star + len(items) - len(targets) + 1
        items[star:end] = [items[star:end]]
    if len(items) != len(targets):
        raise error(f"there are {len(targets)} names for {len(items)} value{'s' * (len(items) != 1)}")
    return items


class InlineFunction:
    """A macro, or a function or lambda defined in a kernel: each call traces its body in place."""

    is_traced = True

    def __init__(self, node: ast.FunctionDef | ast.Lambda, outer: Any, signature: inspect.Signature) -> None:
        self._node, self._outer, self.__signature__ = node, outer, signature
        self.__name__ = getattr(node, "name", "<lambda>")
        parameters = (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)
        self._references = {arg.arg for arg in parameters if arg.annotation and _is_reference(arg.annotation)}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        builder = self._outer.builder if isinstance(self._outer, Names) else current(f"`{self.__name__}`")
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as mismatch:
            raise error(f"`{self.__name__}`: {mismatch}") from None
        if builder.calls >= DEEPEST_CALLS:
            raise error(f"macros call each other more than {DEEPEST_CALLS} deep", "end the recursion at compile time")
        bound.apply_defaults()
        names, node = Names(builder, self._outer), self._node
        for name, value in bound.arguments.items():
            if node.args.kwarg and name == node.args.kwarg.arg:
                builder.objects.made(value)
            elif name in self._references:
                value = _reference(name, value)
            names.bind(
                name, value if isinstance(node, ast.Lambda) or name in self._references else by_value(name, value)
            )
        caller = builder.file, builder.node
        builder.file, builder.hint, builder.calls = names.function.__code__.co_filename, (), builder.calls + 1
        with blaming_user(builder):
            tracer = Tracer(builder, names)
            result = tracer.visit(node.body) if isinstance(node, ast.Lambda) else tracer.run(node.body)
        (builder.file, builder.node), builder.calls = caller, builder.calls - 1
        return result


def _is_reference(annotation: ast.expr) -> bool:
    while isinstance(annotation, ast.Call | ast.Subscript):
        annotation = annotation.func if isinstance(annotation, ast.Call) else annotation.value
    last = getattr(annotation, "attr", None) or getattr(annotation, "id", None) or getattr(annotation, "value", "")
    return str(last).rpartition(".")[2] in ("Ref", "Var")


def _reference(name: str, value: Any) -> Any:
    if isinstance(value, Element):
        place = value._place()
        alias = Variable(Load(place.buffer, tuple(map(current().settle, place.args))))
        alias._has_name = True
        return alias
    if isinstance(value, Tile):
        return value
    raise error(f"`{name}` is a T.Ref, so it needs a variable or an element, not `{value}`")


@contextmanager
def blaming_user(builder: Builder) -> Iterator[None]:
    """Gives Python's own errors the line of the kernel that caused them. They keep their type too."""
    try:
        yield
    except TilewrightError as fault:
        if fault.at is None or fault.at.file.startswith(OWN_FILES):
            fault.at = builder.at
        raise
    except Exception as fault:
        if type(fault) not in _ALSO_PYTHONS:
            raise
        message = (
            f"assertion failed: {fault}" if isinstance(fault, AssertionError) else f"{type(fault).__name__}: {fault}"
        )
        cause = fault if _raised_in_users_code(fault) else None
        raise _ALSO_PYTHONS[type(fault)](message, builder.at) from cause


_PYTHON_ERRORS = (
    *(AssertionError, AttributeError, IndexError, KeyError, NameError, NotImplementedError, OverflowError),
    *(RecursionError, RuntimeError, TypeError, ValueError, ZeroDivisionError),
)
_ALSO_PYTHONS: dict[type, type[ProgramError]] = {
    kind: type("ProgramError", (ProgramError, kind), {"__module__": ProgramError.__module__}) for kind in _PYTHON_ERRORS
}


def _raised_in_users_code(fault: BaseException) -> bool:
    last = fault.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return last is not None and not last.tb_frame.f_globals.get("__name__", "").startswith("tilewright.language")
