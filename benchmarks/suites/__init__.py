"""The suites by name. Each is a function that lists cases, and imports no compiler until a candidate is prepared."""

from benchmarks.suites import attention, gemm, grid, hardware, memory, older, ops, serving, startup, wordings

SUITES = {
    "gemm": gemm.shapes,
    "fp8": gemm.fp8,
    "gemm-four-stages": gemm.four_stages,
    "gemm-small-grids": gemm.small_grids,
    "gemm-odd-rows": gemm.odd_rows,
    "gemm-sweep": gemm.sweep,
    "attention": attention.forward,
    "attention-variants": attention.variants,
    "attention-sweep": attention.sweep,
    "attention-backward": attention.backward,
    "attention-older": older.with_cp_async,
    "attention-older-tma": older.with_tma,
    "rms-norm": memory.rms_norm,
    "rows": memory.rows,
    "loops": memory.loops,
    "grid": grid.cases,
    "hardware": hardware.cases,
    "wordings": wordings.cases,
    "launch": startup.launch,
    "compile": startup.compiles,
    "ops-matmul": ops.matmul,
    "ops-attention": ops.attention,
    "ops-rows": ops.rows,
    "ops-fp8": serving.fp8,
    "ops-int4": serving.int4,
    "ops-experts": serving.experts,
    "ops-decode": serving.decode,
    "ops-vocabulary": serving.vocabulary,
}
DEFAULT = ["gemm", "fp8", "attention", "rms-norm"]
