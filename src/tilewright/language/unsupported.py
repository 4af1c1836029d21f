"""What stands for a name that the language lacks: an error, or for a module of TileLang's, the language itself."""

from __future__ import annotations

import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from types import ModuleType
from typing import Any, NoReturn

from tilewright.diagnostics import ProgramError, suggest
from tilewright.language.builder import error, here

_TVM = """Any AnyDType Assert BufferLoad Call CallEffectKind CommReducer IterVar JITFunc KernelLaunchFrame Let
ProducerLoad Ptr Range Reduce StringImm TVMBackend.* WarpSpecializeFrame While allocate anylist_.* arg axis bind
block_name_suffix_context buffer buffer_(decl|store|var) (tvm_)?call_(c?packed(_lowered)?|intrin|kernel|llvm_.*)
decl_buffer (start|end)_profile_intrinsic env_thread func_(name|ret) get_active_lane_mask
(get|has)_let_value index_map init iter_var launch_thread let llvm_.* lookup_param meta_var q_multiply_shift.* reads ret
sblock.* target tvm_(stack_.*|struct_.*|throw_last_error|tuple) undef validate_gemm_ab_dtypes var void vscale where
writes"""
SUBMODULES = """annotations atomic builtin common copy_op customize eager experimental fill_op frame gemm_op kernel
logical loop math_intrinsics meta overrides proxy reduce_op scan_op symbolics tile_schedule tir utils warp_specialize"""

_REASONS: list[tuple[str, str, str | None]] = [
    (
        "(?i:.*(tcgen05|umma|tmem|sm120).*) clc_.* tma_(gather4.*|scatter4|load_2sm) .*_block_scale "
        "mma_gemm_blockscaled make_blockscaled_gemm_layout is_f8f6f4_family is_float4_e2m1_unpacked",
        "it is for instructions newer than Hopper",
        "use T.gemm and T.copy, which run on those GPUs too",
    ),
    (
        "(tvm_)?(mfma|rdna_wmma).* ds_read_.* (MatrixCore|WMMA)IntrinEmitter .*simdgroup.*",
        "it is for another vendor's hardware",
        None,
    ),
    (
        "tvm_(b?mma_sync|fill_fragment|(load|store)_matrix_sync)",
        "it works on TVM's wmma scopes, which TileLang cannot allocate either",
        "use T.ptx_ldmatrix and T.ptx_mma",
    ),
    (
        "create_barriers ptx_wait_barrier ptx_cp_async_bulk",
        "it works on TVM's numbered barriers, which TileLang cannot compile either",
        "use T.alloc_barrier, T.mbarrier_wait_parity and T.tma_copy",
    ),
    (_TVM, "it builds or inspects TVM's IR, and Tilewright has none", "write the statement in plain Python"),
]
"""Patterns of TileLang's names that are left out, with spaces between them; why; and what to do instead."""


class UnknownName(ProgramError, AttributeError):
    """It is an `AttributeError` too, so that `hasattr(T, name)` works."""


def missing_name(name: str, known: Iterable[str]) -> UnknownName:
    if name.startswith("__") and name.endswith("__"):
        return UnknownName(f"the language has no attribute {name!r}")
    for patterns, reason, fix in _REASONS:
        if re.fullmatch("|".join(patterns.split()), name):
            return UnknownName(f"T.{name} cannot be used: {reason}", here(), fix)
    alike = (other for other in known if SequenceMatcher(None, name.lower(), other.lower()).ratio() >= 0.8)
    return UnknownName(f"the language has no T.{name}", here(), suggest(name, alike))


class Submodule:
    """TileLang defines its names in modules such as `T.builtin`. Here each of those has all the names."""

    def __init__(self, name: str, language: ModuleType) -> None:
        self._name, self._language = name, language

    def __getattr__(self, name: str) -> Any:
        return getattr(self._language, name)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise error(f"T.{self._name} is one of TileLang's modules", "call one of its functions")
