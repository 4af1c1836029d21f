"""Pass configs and compile flags, and the `Options` that they stand for."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from enum import Enum
from numbers import Integral
from typing import Any

from tilewright.diagnostics import suggest
from tilewright.ir.program import Options
from tilewright.language.builder import current, error
from tilewright.language.keywords import to_flag


class PassConfigKey(str, Enum):
    """The keys of `pass_configs`. Their strings serve as well."""

    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"
    TL_DISABLE_FAST_MATH = "tl.disable_fast_math"
    TL_DISABLE_THREAD_STORAGE_SYNC = "tl.disable_thread_storage_sync"
    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    TL_ENABLE_ASYNC_COPY = "tl.enable_async_copy"
    TIR_DISABLE_VECTORIZE = "tirx.disable_vectorize"
    TL_DISABLE_DATA_RACE_CHECK = "tl.disable_data_race_check"
    TL_DISABLE_OUT_OF_BOUND_WARNING = "tl.disable_out_of_bound_warning"
    TL_DEVICE_COMPILE_FLAGS = "tl.device_compile_flags"
    DISABLE_SPLIT_K = "tilewright.disable_split_k"
    CUDA_COMPILER = "cuda.compiler"
    CUDA_NVCC_ALLOW_UNSUPPORTED_COMPILER = "cuda.nvcc_allow_unsupported_compiler"

    # Hints that change nothing here.
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"
    TL_PTXAS_REGISTER_USAGE_LEVEL = "tl.ptxas_register_usage_level"
    TL_ENABLE_PTXAS_VERBOSE_OUTPUT = "tl.enable_ptxas_verbose_output"
    TL_DISABLE_VECTORIZE_256 = "tl.disable_vectorize_256"
    TL_ENABLE_LOWER_LDGSTG = "tl.enable_lower_ldgstg"
    TL_ENABLE_LOWER_LDGSTG_PREDICATED = "tl.enable_lower_ldgstg_predicated"
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = "tl.enable_aggressive_shared_memory_merge"
    TL_DISABLE_SHARED_MEMORY_REUSE = "tl.disable_shared_memory_reuse"
    TL_CONFIG_INDEX_BITWIDTH = "tl.config_index_bitwidth"
    TL_FORCE_LET_INLINE = "tl.force_let_inline"
    TL_LAYOUT_VISUALIZATION_ENABLE = "tl.layout_visualization_enable"
    TL_LAYOUT_VISUALIZATION_FORMATS = "tl.layout_visualization_formats"
    TL_SIMPLIFY = "tl.Simplify"
    TL_DISABLE_BUFFER_INIT_CHECK = "tl.disable_buffer_init_check"
    TL_DISABLE_PRELOWER_SEMANTIC_CHECK = "tl.disable_prelower_semantic_check"
    TL_ENABLE_AUTO_SCHEDULE = "tl.enable_auto_schedule"
    TL_ENABLE_AUTO_WARP_SPECIALIZATION = "tl.enable_auto_warp_specialization"
    TL_EMIT_LINE_DIRECTIVES = "tl.emit_line_directives"
    TL_LAYOUT_COST_MODEL = "tl.layout_cost_model"
    TL_REDUCER_FORCE_BASELINE = "tl.reducer_force_baseline"
    TL_ENABLE_FP32X2_REDUCTION = "tl.enable_fp32x2_reduction"
    TL_ENABLE_VECTORIZE_PLANNER_VERBOSE = "tl.enable_vectorize_planner_verbose"
    TL_DEBUG_MERGE_SHARED_MEMORY_ALLOCATIONS = "tl.debug_merge_shared_memory_allocations"
    TL_DISABLE_SHUFFLE_ELECT = "tl.disable_shuffle_elect"
    TL_DISABLE_LOOP_UNSWITCHING = "tl.disable_loop_unswitching"
    TL_LOOP_UNSWITCHING_ALLOW_NON_TRIVIAL_ELSE = "tl.loop_unswitching_allow_non_trivial_else"
    TL_STORAGE_REWRITE_DETECT_INPLACE = "tl.storage_rewrite_detect_inplace"
    TL_AST_PRINT_ENABLE = "tl.ast_print_enable"
    TIR_DISABLE_CSE = "tirx.disable_cse_tir"
    TIR_DISABLE_STORAGE_REWRITE = "tirx.disable_storage_rewrite"
    TIR_MERGE_STATIC_SMEM = "tirx.merge_static_smem"
    TIR_SIMPLIFY = "tirx.Simplify"
    TIR_USE_ASYNC_COPY = "tirx.use_async_copy"

    def __str__(self) -> str:
        return self.value


_ENABLES = {
    PassConfigKey.TL_ENABLE_FAST_MATH: "fast_math",
    PassConfigKey.TL_ENABLE_ASYNC_COPY: "async_copy",
    PassConfigKey.CUDA_NVCC_ALLOW_UNSUPPORTED_COMPILER: "allow_unsupported_host_compiler",
}
_DISABLES = {
    PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: "implicit_barriers",
    PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: "warp_specialization",
    PassConfigKey.TL_DISABLE_TMA_LOWER: "tma",
    PassConfigKey.TL_DISABLE_WGMMA: "wgmma",
    PassConfigKey.TIR_DISABLE_VECTORIZE: "vectorize",
    PassConfigKey.DISABLE_SPLIT_K: "split_k",
    PassConfigKey.TL_DISABLE_DATA_RACE_CHECK: "race_check",
    PassConfigKey.TL_DISABLE_OUT_OF_BOUND_WARNING: "bounds_warning",
}


def _key(given: Any) -> PassConfigKey:
    text = str(given)
    try:
        return PassConfigKey("tirx." + text[4:] if text.startswith("tir.") else text)
    except ValueError:
        raise error(f"{text!r} is not a pass config", suggest(text, map(str, PassConfigKey))) from None


_KINDS: dict[PassConfigKey, type] = {
    PassConfigKey.TL_DEVICE_COMPILE_FLAGS: object,  # `_split` checks these
    PassConfigKey.CUDA_COMPILER: str,
    PassConfigKey.TL_PTXAS_REGISTER_USAGE_LEVEL: Integral,
    PassConfigKey.TL_CONFIG_INDEX_BITWIDTH: Integral,
    PassConfigKey.TL_LAYOUT_VISUALIZATION_FORMATS: str,
    PassConfigKey.TL_LAYOUT_COST_MODEL: str,
    PassConfigKey.TL_SIMPLIFY: Mapping,
    PassConfigKey.TIR_SIMPLIFY: Mapping,
}
"""What the keys take that are not flags."""
_KIND_NAMES: dict[type, str] = {str: "a string", Integral: "an integer", Mapping: "a dictionary"}


def _read(pass_configs: Any) -> dict[PassConfigKey, Any]:
    """The configs that are set. `None` leaves one as it is."""
    if not isinstance(pass_configs, Mapping):
        raise error(f"pass_configs needs a dictionary, but is a {type(pass_configs).__name__}")
    given = {_key(key): value for key, value in pass_configs.items()}
    configs = {key: value for key, value in given.items() if value is not None}
    for key, value in configs.items():
        if key not in _KINDS:
            configs[key] = to_flag(value, f"the pass config {key}")
        elif not isinstance(value, kind := _KINDS[key]):
            raise error(f"the pass config {key} must be {_KIND_NAMES[kind]}, not {value!r:.60}")
    return configs


def configured(
    options: Options,
    pass_configs: Mapping[Any, Any] | None = None,
    compile_flags: str | Iterable[str] | None = None,
) -> Options:
    """`options`, changed as the pass configs and compile flags say."""
    configs = _read(pass_configs or {})
    changes: dict[str, Any] = {name: configs[key] for key, name in _ENABLES.items() if key in configs}
    changes |= {name: not configs[key] for key, name in _DISABLES.items() if key in configs}
    if (compiler := configs.get(PassConfigKey.CUDA_COMPILER, options.compiler)) not in ("nvrtc", "nvcc"):
        raise error(f'cuda.compiler must be "nvrtc" or "nvcc", not {compiler!r}')
    flags = [*_split(configs.get(PassConfigKey.TL_DEVICE_COMPILE_FLAGS)), *_split(compile_flags)]
    if any(flag.lstrip("-") == "use_fast_math" for flag in flags):
        changes["fast_math"] = True
    if configs.get(PassConfigKey.TL_DISABLE_FAST_MATH):
        changes["fast_math"] = False
    kept = _without_tilelangs_headers([flag for flag in flags if flag.lstrip("-") != "use_fast_math"])
    return replace(options, compiler=compiler, compile_flags=(*options.compile_flags, *kept), **changes)


def _split(flags: Any) -> list[str]:
    """A text may hold several flags, quoted as in a shell. A path is one word."""
    if isinstance(flags, os.PathLike):
        return [os.fsdecode(flags)]
    if not isinstance(flags, str):
        if flags is not None and not isinstance(flags, Iterable):
            raise error(f"a compile flag must be a string or a path, not {flags!r}")
        return [word for item in flags or () for word in _split(item)]
    try:
        return shlex.split(flags)
    except ValueError as fault:
        raise error(f"the compile flags {flags!r} cannot be read: {fault}") from None


def _without_tilelangs_headers(flags: list[str]) -> list[str]:
    """Programs add these where TileLang's own output forgets one. A call that needs one still fails, by name."""
    kept: list[str] = []
    for flag in flags:
        if flag.startswith("tl_templates/") and kept[-1:] in (["-include"], ["--pre-include"]):
            kept.pop()
        else:
            kept.append(flag)
    return kept


def annotate_pass_configs(configs: Mapping[Any, Any]) -> None:
    """Sets pass configs from inside the program."""
    builder = current("T.annotate_pass_configs")
    builder.options = configured(builder.options, configs)


def annotate_compile_flags(flags: str | Iterable[str]) -> None:
    """Adds flags for the CUDA compiler from inside the program."""
    builder = current("T.annotate_compile_flags")
    builder.options = configured(builder.options, compile_flags=flags)
