"""The import hooks behind `install`. A module is imported once, under its own name, and then shared."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import tilewright
from tilewright.diagnostics import ProgramError
from tilewright.layout import hints

VERSION = f"0.1.15+tilewright.{tilewright.__version__}"
"""The release of TileLang whose language this is. Programs choose between spellings by `tilelang.__version__`."""

# Rare paths, each with where its names are; "*" gives a module that has some.
# Any other name there can be imported, and is an error to use.
_LAYOUTS = {name: f"tilewright.language:{name}" for name in ("Fragment", "Layout")}
_INTRINSICS = {"make_mma_swizzle_layout": "tilewright.layout:make_swizzled_layout"} | {
    name: f"tilewright.language:{name}"
    for name in (
        *("TensorCoreIntrinEmitter", "TensorCoreIntrinEmitterWithLadderTransform", "SparseTensorCoreIntrinEmitter"),
        *("WGMMATensorCoreIntrinEmitter", "WGSparseTensorCoreIntrinEmitter", "WGMMADescriptorParams"),
        *("compute_gmma_descriptor", "get_ldmatrix_offset", "get_mma_micro_size", "get_swizzle_layout"),
        "mma_store_index_map",
    )
}
_INTRINSICS["TransformKind"] = "tilewright.language.hardware.emitters.ladder:TransformKind"
_SWIZZLE_MODE = {"SwizzleMode": "tilewright.language.hardware.matrix_descriptors:SwizzleMode"}
_FOR_WARPGROUPS = _INTRINSICS | _SWIZZLE_MODE
_FOR_WARPGROUPS["TensorCoreIntrinEmitter"] = _INTRINSICS["WGMMATensorCoreIntrinEmitter"]
_HINTS = _LAYOUTS | {name: f"{hints.__name__}:{name}" for name in dir(hints) if name.startswith("make_")}
_LANGUAGE = {"*": "tilewright.language"}
_INTERNALS = """_ffi_api cuda.intrinsics.macro.mma_sm120_macro_generator
engine.lower ir jit.abi jit.adapter jit.adapter.base jit.adapter.nvrtc
jit.adapter.nvrtc.adapter jit.adapter.nvrtc.include_paths jit.adapter.tvm_ffi jit.adapter.wrapper
language.eager.ast language.tir.exports rocm tvm.script tvm.script.ir_builder
tvm.script.ir_builder.base"""
_WRAPPED = {"_legalize_result_idx"}
"""Private methods that libraries wrap on import, to work around TileLang's faults."""
_SPARSE = {
    name: f"tilewright.sparse:{name}" for name in ("GROUP_CONFIG", "compress", "get_e_factor", "get_e_replicate_factor")
}
_PARTIAL: dict[str, dict[str, str]] = {
    **{path: {} for path in _INTERNALS.split()},
    **{f"language.{path}": _LANGUAGE for path in ("tir.ir", "tir.op")},
    **{f"tvm.{path}.{part}": {"*": "tilewright.tvm.tirx"} for path in ("tir", "tirx") for part in ("expr", "op")},
    "autotuner.param": {"AutotuneResult": "tilewright.autotuner.search:AutotuneResult"},
    "rocm.target": {"check_hip_availability": "builtins:bool"},
    "cache": {"clear_cache": "tilewright:clear_cache"},
    "carver.template": {},
    "carver.roller": {},
    "carver.roller.rasterization": {},
    "cuda.intrinsics": _INTRINSICS,
    "cuda.intrinsics.layout": {},
    "cuda.intrinsics.layout.mma_layout": _INTRINSICS,
    "cuda.intrinsics.layout.utils": _INTRINSICS,
    "cuda.intrinsics.macro": {},
    "cuda.intrinsics.macro.mma_macro_generator": _INTRINSICS,
    "cuda.intrinsics.macro.mma_sp_macro_generator": _INTRINSICS,
    "cuda.intrinsics.macro.wgmma_macro_generator": _FOR_WARPGROUPS,
    "cuda.intrinsics.macro.wgmma_sp_macro_generator": _INTRINSICS,
    "cuda.language": _LANGUAGE,
    "cuda.intrinsics.sparse_layout": _SPARSE,
    "cuda.language.intrinsics": _INTRINSICS,
    "engine": {"KernelParam": "tilewright.runtime.params:KernelParam"},
    "engine.callback": {},
    "engine.param": {"KernelParam": "tilewright.runtime.params:KernelParam"},
    "intrinsics": _INTRINSICS,
    "intrinsics.mma_layout": _INTRINSICS,
    "intrinsics.mma_macro_generator": _INTRINSICS,
    "intrinsics.wgmma_macro_generator": _FOR_WARPGROUPS,
    "jit.kernel": {"JITKernel": "tilewright:JITKernel"},
    "language.fp8": {
        name: f"tilewright.compat.fp8:{name}" for name in ("determine_fp8_type", "determine_torch_fp8_type")
    },
    "layout": _HINTS | _SWIZZLE_MODE,
    "layout.swizzle": _HINTS,
    "profiler.bench": {"do_bench": "tilewright.profiler:do_bench"},
    "tileop": {},
    "tileop.base": {"GemmWarpPolicy": "tilewright.language:GemmWarpPolicy"},
    "tools": {},
    "utils.language": {"to_buffer_region": f"{__name__}:_as_it_is"},
    "utils.sparse": _SPARSE,
}


def _as_it_is(tile: Any) -> Any:
    """A buffer or a slice serves as a region."""
    return tile


def unsupported(name: str) -> Any:
    """Stands for a name that programs import at the top, and may never use."""

    def refuse(*args: object, **options: object) -> None:
        from tilewright.diagnostics import Position

        caller = sys._getframe(1)
        raise ProgramError(f"Tilewright does not have {name}", Position(caller.f_code.co_filename, caller.f_lineno))

    def member(kind: type, wanted: str) -> Any:
        if wanted not in _WRAPPED and (wanted.startswith("_") or not wanted.isupper()):
            raise AttributeError(f"Tilewright does not have {name}.{wanted}")
        return unsupported(f"{name}.{wanted}")

    return type("Unsupported", (type,), {"__getattr__": member})(name.rpartition(".")[2], (), {"__init__": refuse})


def _module(name: str, attribute: Callable[[str], Any], **attributes: Any) -> ModuleType:
    module = ModuleType(name)
    module.__dict__.update(
        attributes, __getattr__=attribute, __path__=[], __spec__=ModuleSpec(name, None, is_package=True)
    )
    return module


def _partial(name: str, known: dict[str, str]) -> ModuleType:
    def attribute(wanted: str) -> Any:
        if wanted in known:
            return _imported(known[wanted])
        if "*" in known and hasattr(home := importlib.import_module(known["*"]), wanted) and wanted != "__file__":
            return getattr(home, wanted)
        if wanted.startswith("__"):
            raise AttributeError(f"module {name!r} has no attribute {wanted!r}")
        if f"{name}.{wanted}".removeprefix("tilelang.") in _PARTIAL:
            return importlib.import_module(f"{name}.{wanted}")
        return unsupported(f"{name}.{wanted}")

    return _module(name, attribute)


def _imported(place: str) -> Any:
    module, _, name = place.partition(":")
    return getattr(importlib.import_module(module), name)


def _top_level(wanted: str) -> Any:
    if wanted in _PARTIAL:
        return importlib.import_module(f"tilelang.{wanted}")
    return _imported(_LAYOUTS.get(wanted, f"tilewright:{wanted}"))


def _tilelang(name: str) -> Callable[[], Any] | None:
    path = name.partition(".")[2]
    if not path:
        return lambda: _module(name, _top_level, __version__=VERSION)
    if path in _PARTIAL:
        return lambda: _partial(name, _PARTIAL[path])
    if path.startswith("language.") and path.partition(".")[2] in _language_modules():
        return lambda: _partial(name, _LANGUAGE)
    if path == "language.dtypes":
        return _dtypes
    if path == "jit":  # both a module and the decorator
        return _jit_as_module
    return _existing(f"tilewright.{path}")


def _language_modules() -> list[str]:
    from tilewright.language.unsupported import SUBMODULES

    return SUBMODULES.split()


def _jit_as_module() -> Any:
    from tilewright.kernel.jit import JITFunction

    names = {"jit": tilewright.jit, "compile": tilewright.compile, "JITKernel": tilewright.JITKernel}
    names["par_compile"] = tilewright.par_compile
    spec = ModuleSpec("tilelang.jit", None, is_package=True)
    tilewright.jit.__dict__.update(names, JITImpl=JITFunction, __path__=[], __spec__=spec)
    return tilewright.jit


def _dtypes() -> Any:
    """The module itself, since the import puts it in the place of `T.dtypes`."""
    from tilewright.language import dtypes

    lacking = "resolve_torch_storage_dtype"
    vars(dtypes).update({"_all_dtypes": tuple(dtypes._BY_NAME), lacking: unsupported(f"T.dtypes.{lacking}")})
    return dtypes


def _existing(name: str) -> Callable[[], Any] | None:
    try:
        found = name in sys.modules or importlib.util.find_spec(name)
    except ModuleNotFoundError:
        return None
    return (lambda: importlib.import_module(name)) if found else None


def _tvm(name: str) -> Callable[[], Any] | None:
    is_ours = name == "tvm" or sys.modules["tvm"].__name__ == "tilewright.tvm"
    if is_ours and name in _PARTIAL:
        return lambda: _partial(name, _PARTIAL[name])
    return _existing(f"tilewright.{name}") if is_ours else None


class _Finder:
    def __init__(self, package: str, resolve: Callable[[str], Callable[[], Any] | None]) -> None:
        self._package, self._resolve = package, resolve

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        make = self._resolve(name) if name.partition(".")[0] == self._package else None
        loader: Any = self
        return ModuleSpec(name, loader, loader_state=make, is_package=True) if make else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        """An import gives whatever stands in `sys.modules` when this returns."""
        sys.modules[module.__name__] = module.__spec__.loader_state()


class _TileLangFinder(_Finder):
    def find_distributions(self, context: Any = None) -> list[Any]:
        """Answers `importlib.metadata.version("tilelang")`, and adds nothing to a list of all packages."""
        from importlib.metadata import Distribution

        class Described(Distribution):
            def read_text(self, filename: str) -> str | None:
                return f"Name: tilelang\nVersion: {VERSION}\n" if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                raise FileNotFoundError(path)

        return [Described()] if getattr(context, "name", None) == "tilelang" else []


TILELANG, TVM = _TileLangFinder("tilelang", _tilelang), _Finder("tvm", _tvm)
