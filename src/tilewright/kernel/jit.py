"""`jit` and `compile`."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, overload
from weakref import WeakValueDictionary

from tilewright.diagnostics import (
    ArgumentError,
    Position,
    ProgramError,
    TilewrightError,
    caller,
    plainly_reported,
    warn,
)
from tilewright.ir.program import Options, Program
from tilewright.kernel import keys, torch_op
from tilewright.kernel.compiled import JITKernel
from tilewright.kernel.eager import MISS, Specialisation
from tilewright.kernel.options import CompileOptions
from tilewright.language.entry.eager import EagerFunction, is_eager, recording
from tilewright.language.options import configured
from tilewright.runtime import targets
from tilewright.runtime.generated import define, tuple_text


@plainly_reported
def compile(
    func: Program,
    out_idx: int | Sequence[int] | None = None,
    *,
    target: Any = None,
    target_host: Any = None,
    execution_backend: Any = None,
    verbose: Any = None,
    pass_configs: Mapping[Any, Any] | None = None,
    compile_flags: str | Iterable[str] | None = None,
) -> JITKernel:
    """Makes a kernel of a program. The options are those of `jit`."""
    return JITKernel(
        func, out_idx, target=target, pass_configs=pass_configs, compile_flags=compile_flags
    )._check_early()


def par_compile(
    funcs: Iterable[Program],
    out_idx: int | Sequence[int] | None = None,
    *,
    num_workers: int | None = None,
    ignore_error: bool = False,
    executor: str = "thread",
    **options: Any,
) -> list[Any]:
    """`compile` on several threads, for each program, whichever `executor` is named. An ignored error gives None."""
    CompileOptions.of(**options)
    if executor not in ("thread", "process"):
        raise ArgumentError(f'executor must be "thread" or "process", not {executor!r}', caller())
    return _on_threads(lambda func: compile(func, out_idx, **options), funcs, num_workers, ignore_error)


def _on_threads(
    make: Callable[[Any], JITKernel], items: Iterable[Any], workers: int | None, lenient: bool
) -> list[Any]:
    from concurrent.futures import ThreadPoolExecutor

    def one(item: Any) -> JITKernel | None:
        with suppress(*[Exception] * lenient):
            return make(item)
        return None

    with ThreadPoolExecutor(workers or len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(one, items))


@overload
def jit(func: Callable[..., Any], **options: Any) -> JITFunction: ...
@overload
def jit(func: None = None, **options: Any) -> Callable[[Callable[..., Any]], JITFunction]: ...
def jit(func: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Decorates a function that returns a program (lazy), or one that is itself a program (eager).

    Calling a lazy function gives a kernel. Calling an eager one runs it on the tensors given.

    Options:
        out_idx: the parameters that each call of a lazy function's kernel allocates and returns.
        target: an architecture such as "sm_90"; by default that of each call's GPU.
        pass_configs: a dictionary keyed by `PassConfigKey`.
        compile_flags: options for the CUDA compiler, spelt as for nvcc.
        debug_root_path: a folder that receives the text of each program and its CUDA.
    """
    return functools.partial(JITFunction, **options) if func is None else JITFunction(func, **options)


class JITFunction:
    """What `jit` makes of a function."""

    __name__: str
    __qualname__: str
    _usual: Specialisation

    @plainly_reported
    def __init__(self, func: Callable[..., Any], **options: Any) -> None:
        if not callable(func) or isinstance(func, JITFunction):
            fix = "for a program, use tilewright.compile; write options as keywords"
            raise ProgramError(f"jit needs a Python function, not a {type(func).__name__}", fix=fix)
        self.__name__ = type(func).__name__
        functools.update_wrapper(self, func, updated=())
        self.func, self.signature = func, inspect.signature(func)
        code = getattr(inspect.unwrap(func), "__code__", None)
        self._at = Position(code.co_filename, code.co_firstlineno) if code else None
        self._eager = EagerFunction(func) if is_eager(func) else None
        self._run_time = self._eager.run_time if self._eager else ()
        parameters = self.signature.parameters.values()
        self._positional = tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._static = tuple(p.name for p in parameters if p.name not in self._run_time)
        self._start(options)

    def _start(self, options: dict[str, Any]) -> None:
        self._debug_folder = options.pop("debug_root_path", None)
        self._options, chosen = options, CompileOptions.of(**options)
        self.out_idx, self.pass_configs = chosen.out_idx, chosen.pass_configs
        try:
            configured(Options(), chosen.pass_configs, chosen.compile_flags)
            targets.read_target(chosen.target)
        except TilewrightError as error:
            error.at = caller()
            raise
        if self._eager and self.out_idx is not None:
            fix = "make outputs with T.empty, and return them"
            raise ProgramError(f"{self.__name__} is called directly on tensors, so it takes no out_idx", self._at, fix)
        self._known: dict[Hashable, Any] = {}
        self._by_program: WeakValueDictionary[str, JITKernel] = WeakValueDictionary()
        self._siblings: dict[Hashable, JITFunction] = {}
        self._call: Callable[..., Any] = self._first_eager_call if self._eager else self._lazy_call
        self._usual_count = -1
        self._is_traced, self._token = torch_op.tracing_test(), torch_op.enrol(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_traced():
            return torch_op.call_function(self, args, kwargs, self._token)
        try:
            if len(args) == self._usual_count and not kwargs and (result := self._usual.run(args)) is not MISS:
                return result
            return self._call(*args, **kwargs)
        except TilewrightError as error:
            raise error.with_traceback(None) from error.__cause__
        except TypeError:
            if self._eager:  # where Python itself refused the arguments, say why in the user's terms
                self._by_name(args, kwargs)
            raise

    def __repr__(self) -> str:
        return f"<{'eager' if self._eager else 'lazy'} jit function {self.__name__}>"

    def __reduce__(self) -> str:
        return self.__qualname__

    @plainly_reported
    def compile(self, /, *args: Any, **kwargs: Any) -> JITKernel:
        """The kernel for these arguments. For an eager function, keywords may give constants in place of tensors."""
        return self._traced(args, kwargs)[0]._check_early()

    def get_tir(self, /, *args: Any, **kwargs: Any) -> Program:
        """The traced program, for the arguments that `compile` takes."""
        return self._traced(args, kwargs)[0].prim_func

    def get_kernel_source(self, /, *args: Any, **kwargs: Any) -> str:
        """The CUDA text, for the arguments that `compile` takes."""
        return self._traced(args, kwargs)[0].get_kernel_source()

    def par_compile(
        self,
        configs: Iterable[Mapping[str, Any] | Sequence[Any]],
        num_workers: int | None = None,
        ignore_error: bool = False,
    ) -> list[Any]:
        """`compile` on several threads, for each dictionary or tuple of arguments. An ignored error gives None."""
        if isinstance(configs, Mapping):
            raise ArgumentError("par_compile needs a list with a dictionary or tuple for each kernel", caller())

        def one(config: Mapping[str, Any] | Sequence[Any]) -> JITKernel:
            if isinstance(config, Mapping):
                return self.compile(**config)
            return self.compile(*config) if isinstance(config, tuple | list) else self.compile(config)

        return _on_threads(one, configs, num_workers, ignore_error)

    def _with_options(self, **changes: Any) -> JITFunction:
        if (key := keys.freeze(changes)) not in self._siblings:
            sibling = object.__new__(JITFunction)
            sibling.__dict__.update(self.__dict__)
            sibling._start({"debug_root_path": self._debug_folder} | self._options | changes)
            self._siblings[key] = sibling
        return self._siblings[key]

    def _kernel_of(self, program: Program) -> JITKernel:
        """Tracing again, after a change in what it read, often gives the same program; that keeps its kernel."""
        kernel = JITKernel(program, **self._options)
        kernel = self._by_program.setdefault(kernel._builder.fingerprint, kernel)
        if self._debug_folder:
            stem = f"{self.__name__.strip('<>')}-{kernel._builder.fingerprint[:8]}"
            folder, source = Path(self._debug_folder).expanduser(), kernel.get_kernel_source()
            try:
                folder.mkdir(parents=True, exist_ok=True)
                (folder / f"{stem}.txt").write_text(repr(kernel.prim_func), encoding="utf-8")
                (folder / f"{stem}.cu").write_text(source, encoding="utf-8")
            except OSError as error:
                warn(f"cannot write to debug_root_path ({folder}): {error.strerror}", self._at)
        return kernel

    def _traced(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[JITKernel, list[Any] | None]:
        """The kernel, not yet checked or lowered, and its arguments if these hold them all."""
        if not self._eager:
            return self._lazy_kernel(args, kwargs)[1], None
        arguments = self._defaults | self._by_name(args, kwargs)
        specialisation = self._specialisation(arguments)
        kernel, parameters = self._placed(lambda: specialisation.kernel(specialisation.constants(arguments)))
        return kernel, [arguments[name] for name in parameters] if arguments.keys() >= set(parameters) else None

    def _placed(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except ArgumentError as error:
            if error.at is None:
                error.at, error.message = self._at, f"{self.__name__}: {error.message}"
            raise

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if len(args) > len(self._positional):
            message = (
                f"takes at most {len(self._positional)} arguments ({', '.join(self._positional)}), but got {len(args)}"
            )
            raise ArgumentError(f"{self.__name__}: {message}", self._at)
        arguments = dict(zip(self._positional, args))
        for name, value in kwargs.items():
            if name in arguments:
                raise ArgumentError(f"{self.__name__}: got two values for {name}", self._at)
            arguments[name] = value
        return arguments

    def _lazy_call(self, /, *args: Any, **kwargs: Any) -> JITKernel:
        known = self._known.get(spelling := keys.spelling(args, kwargs))
        if known is None or not known[0]():
            known = self._lazy_kernel(args, kwargs)
            known[1]._check_early()
            self._known[spelling] = known
        return known[1]

    def _lazy_kernel(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Callable[[], bool], JITKernel]:
        try:
            (bound := self.signature.bind(*args, **kwargs)).apply_defaults()
        except TypeError as error:
            raise ArgumentError(f"{self.__name__}: {error}", self._at) from None
        known = self._known.get(key := keys.freeze(bound.arguments))
        if known is None or not known[0]():
            with recording(self.func, bound.arguments.values()) as dependencies:
                program = self.func(*args, **kwargs)
            if not isinstance(program, Program):
                fix = "return the function that @T.prim_func decorates, or annotate the tensors to call it on them"
                raise ProgramError(f"{self.__name__} returned a {type(program).__name__}, not a program", self._at, fix)
            known = self._known[key] = (keys.watch(dependencies), self._kernel_of(program))
        return known

    def _specialisation(self, arguments: Mapping[str, Any]) -> Specialisation:
        assert self._eager
        eager, static = self._eager, {name: arguments[name] for name in self._static if name in arguments}
        key = tuple(keys.freeze(static.get(name, MISS)) for name in self._static)
        known = self._known.get(key)
        if known is None or not known.unchanged():
            known = self._known[key] = self._placed(lambda: Specialisation(eager, static, self._kernel_of))
        return known

    def _eager_call(self, arguments: dict[str, Any]) -> Any:
        specialisation = self._specialisation(arguments)
        for name in self._run_time:
            if name not in arguments:
                fix = f"pass it; to make a kernel without running it, call {self.__name__}.compile"
                raise ArgumentError(f"{self.__name__}: needs a value for {name}", self._at, fix)
        kernel, parameters = self._placed(lambda: specialisation.kernel(specialisation.constants(arguments)))
        result = kernel._dispatcher.entry([arguments[name] for name in parameters])
        if arguments.keys() <= self.signature.parameters.keys():
            specialisation.speed_up(arguments, parameters)
            if self._is_usual(arguments):
                self._usual, self._usual_count = specialisation, len(self._run_time)
        return result

    def _is_usual(self, arguments: Mapping[str, Any]) -> bool:
        """Whether the call could have passed only its run-time arguments, by position. Such a one needs no binding."""
        static = [(arguments.get(name), self._defaults.get(name, MISS)) for name in self._static]
        are_defaults = all(value is default and keys.is_immutable(value) for value, default in static)
        return are_defaults and self._positional[: len(self._run_time)] == self._run_time

    def _first_eager_call(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._eager_call(self._defaults | self._by_name(args, kwargs))
        self._call, self._is_traced = self._generated_call(), torch_op.tracing_test()
        return result

    def _generated_call(self) -> Callable[..., Any]:
        """A function with the user's parameter names, so that Python itself binds keywords and defaults."""
        names = list(self.signature.parameters)
        own = "_" * max(map(len, names), default=0) + "_"  # a prefix that none of those names has

        def slow(values: Sequence[Any], surplus: Sequence[Any], extra: dict[str, Any]) -> Any:
            if surplus:
                self._by_name((*self._positional, *surplus), {})
            return self._eager_call({name: value for name, value in zip(names, values) if value is not MISS} | extra)

        helpers = {
            "known": self._known.get,
            "freeze": keys.freeze,
            "type": type,
            "int": int,
            "slow": slow,
            "miss": MISS,
        }
        helpers |= {f"default_{name}": self._defaults.get(name, MISS) for name in names}
        declared = [f"{name}={own}default_{name}" for name in names]
        declared.insert(len(self._positional), f"*{own}surplus")
        key = "".join(f"{name} if {own}type({name}) is {own}int else {own}freeze({name}), " for name in self._static)
        lines = [
            f"{own}found = {own}known(({key}))",
            f"if {own}found and not ({own}surplus or {own}extra):",
            f"    {own}result = {own}found.run({tuple_text(self._run_time)})",
            f"    if {own}result is not {own}miss: return {own}result",
            f"return {own}slow({tuple_text(names)}, {own}surplus, {own}extra)",
        ]
        header = ", ".join((*declared, f"**{own}extra"))
        return define("call", header, lines, {own + name: value for name, value in helpers.items()})
