"""The matrix products: plain, and grouped for mixtures of experts."""

from __future__ import annotations

from typing import Any

from tilewright.diagnostics import ArgumentError
from tilewright.kernel.replay import replayed
from tilewright.kernel.torch_op import imported
from tilewright.ops._arrays import (
    FLOATS,
    FP8S,
    HALVES,
    Array,
    as_rows,
    dtype_name,
    dtype_of,
    empty,
    is_array,
    refuse_gradient,
    require,
    require_alike,
    wants_gradient,
)
from tilewright.ops._options import one_of, plain
from tilewright.ops._quantized import require_block_scales, require_int4
from tilewright.ops._route import run
from tilewright.ops._settings import narrowed
from tilewright.ops.programs.fp8_gemm import FP8
from tilewright.ops.programs.gemm import ACTIVATIONS


@replayed
def matmul(
    a: Array,
    b: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    scale: Array | float | None = None,
    out_dtype: Any = None,
    fast: bool | None = None,
    a_scales: Array | None = None,
    b_scales: Array | None = None,
    b_zeros: Array | None = None,
) -> Array:
    """`activation(scale * a @ b + bias)` for `a` of shape (..., K) and `b` of shape (K, N), summed in float32.

    A transposed view, such as a linear layer's `weight.T`, is read in place. `activation` is "relu", "gelu",
    "gelu_tanh" or "silu". `scale` is a number or a float32 array of one element. The result has the inputs' dtype by
    default, or bfloat16 for fp8 inputs.

    With `fast`, float32 inputs are cut to TF32, and fp8 sums keep only the tensor cores' precision. By default that
    holds only for PyTorch's float32 tensors, and only if PyTorch's own setting allows TF32.

    fp8 operands may have `a_scales` for 1x128 blocks and `b_scales` for 128x128 ones, as `quantize_fp8` gives them.
    Or `b` comes from `pack_int4`, and stands for `(codes - b_zeros) * b_scales`. Those have a row for each group along
    K, and the zero point is 8 by default. Neither form has a gradient.
    """
    a, b = narrowed(a, b)
    require("matmul", "a", a, (*FLOATS, *FP8S))
    if a.ndim == 0:
        raise ArgumentError("matmul: `a` must have at least one dimension")
    dtype, (*batch, k) = dtype_of(a), a.shape
    if is_array(b) and dtype_of(b) == "int32" and (b.ndim == 3 or b_scales is not None):
        b_scales, b_zeros = narrowed(b_scales, b_zeros)
        require_int4("matmul", a, b, a_scales, b_scales, b_zeros)
    else:
        require("matmul", "b", b, (dtype,), (k, None))
        if b_zeros is not None:
            raise ArgumentError(f"matmul: `b_zeros` goes with weights from `pack_int4`, but `b` is {dtype}")
        if a_scales is not None or b_scales is not None:
            require_block_scales("matmul", a, b, a_scales, b_scales)
    n = b.shape[1]
    if bias is not None:
        require("matmul", "bias", bias, FLOATS, (n,))
    require_alike("matmul", a, b=b, bias=bias)
    if activation is not None:
        one_of("matmul", "activation", activation, ACTIVATIONS)
    out_dtype = dtype_name(out_dtype) if out_dtype is not None else "bfloat16" if dtype in FP8S else dtype
    one_of("matmul", "out_dtype", out_dtype, (*FLOATS, *FP8S))
    if fast is not None and not isinstance(fast, bool):
        raise ArgumentError(f"matmul: `fast` must be True, False or None, but is {fast!r}")
    if dtype in FP8S or out_dtype in FP8S:
        refuse_gradient("matmul in fp8", a, b, bias)

    later = activation if wants_gradient(a, b, bias) else None  # its gradient needs the value that goes into it
    common = (b, bias, _scale_array(scale, a), None if later else activation, out_dtype)
    if b_scales is None:
        out = run("matmul", a, *common, fast)
    else:
        refuse_gradient("matmul of quantised operands", a, bias, a_scales, b_scales, b_zeros)
        row_scales = None if a_scales is None else as_rows(a_scales)
        out = run("quantized_matmul", as_rows(a), *common, row_scales, b_scales, b_zeros)
        out = out.reshape(*batch, n) if a.ndim != 2 else out
    if later:
        functional = imported("torch").nn.functional
        out = functional.gelu(out, approximate="tanh") if later == "gelu_tanh" else getattr(functional, later)(out)
    return out


def _scale_array(scale: Any, like: Array) -> Array:
    if scale is None:
        return None
    if not is_array(scale):
        array = empty(like, (1,), "float32")
        array[:] = float(plain("matmul", "scale", scale))
        return array
    refuse_gradient("matmul's `scale`", scale)
    require("matmul", "scale", scale, ("float32",), (1,) * scale.ndim)
    require_alike("matmul", like, scale=scale)
    return scale.reshape(1)


@replayed
def grouped_matmul(
    a: Array,
    b: Array,
    offsets: Array,
    *,
    gather: Array | None = None,
    scatter: Array | None = None,
    a_scales: Array | None = None,
    b_scales: Array | None = None,
    out_dtype: Any = None,
) -> Array:
    """`out[scatter[r]] = a[gather[r]] @ b[g]` for each row `r` from `offsets[g - 1]` up to `offsets[g]`.

    `a` is (rows, K), `b` is (groups, K, N) and `offsets` is int32. Without `gather` or `scatter`, row `r` stands for
    itself. A row gathered from outside `a` is zeros, and one scattered outside the result is dropped. Rows of the
    result that nothing writes are zeros. fp8 operands have block scales, as in `matmul`.
    """
    op = "grouped_matmul"
    a, b = narrowed(a, b)
    require(op, "a", a, (*HALVES, FP8), (None, None))
    require(op, "b", b, (dtype_of(a),), (None, a.shape[1], None))
    if b.shape[0] == 0:
        raise ArgumentError(f"{op}: `b` must have a matrix for at least one group, but has the shape {tuple(b.shape)}")
    require(op, "offsets", offsets, ("int32",), b.shape[:1])
    if gather is not None:
        require(op, "gather", gather, ("int32", "int64"), (None,))
    if scatter is not None:
        require(op, "scatter", scatter, ("int32", "int64"), (a if gather is None else gather).shape[:1])
    require_alike(op, a, b=b, offsets=offsets, gather=gather, scatter=scatter)
    if dtype_of(a) == FP8 or a_scales is not None or b_scales is not None:
        require_block_scales(op, a, b, a_scales, b_scales)
        refuse_gradient(f"{op} in fp8", a, b, a_scales, b_scales)
    out_dtype = dtype_name(out_dtype) if out_dtype is not None else dtype_of(a) if a_scales is None else "bfloat16"
    one_of(op, "out_dtype", out_dtype, FLOATS)
    return run(op, a, b, offsets, gather, scatter, a_scales, b_scales, out_dtype)
