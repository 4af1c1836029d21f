"""Libraries inspect a traced program, and strip from it the calls that they left as markers."""

import numpy as np
import pytest
from tilewright.tvm import tirx
from tilewright.tvm.tir.stmt_functor import ir_transform, post_order_visit

import tilewright
import tilewright.language as T


@T.prim_func
def marked(x: T.Tensor((4,), "int32"), scale: T.int32, y: T.Tensor((4,), "int32")):
    T.func_attr({"global_symbol": "scaled", "tir.noalias": True})
    T.annotate_pass_configs({"tl.enable_fast_math": True})
    with T.Kernel(1):
        for i in T.Parallel(4):
            T.evaluate(T.call_extern("handle", "marker", i))
            y[i] = x[i] * scale


def is_marker(node):
    return (
        isinstance(node, tirx.Evaluate) and isinstance(node.value, tirx.Call) and node.value.args[0].value == "marker"
    )


def test_a_program_describes_itself():
    assert [(p.name, str(marked.buffer_map[p].dtype)) for p in marked.params if p in marked.buffer_map] == [
        ("x", "int32"),
        ("y", "int32"),
    ]
    assert marked.attrs["global_symbol"] == "scaled" and isinstance(marked, tirx.PrimFunc)
    assert marked.with_attr("global_symbol", "other").script().startswith("def other(")


def test_markers_can_be_found_and_removed():
    seen = []
    post_order_visit(marked.body, seen.append)
    assert sum(map(is_marker, seen)) == 1
    body = ir_transform(marked.body, None, lambda n: tirx.Evaluate(tirx.IntImm("int32", 0)) if is_marker(n) else n)
    stripped = tirx.PrimFunc(list(marked.params), body, marked.ret_type, dict(marked.buffer_map), marked.attrs)
    assert stripped.name == "scaled" and stripped.options.fast_math
    assert tilewright.compile(stripped, -1)(np.arange(4, dtype="int32"), 3).tolist() == [0, 3, 6, 9]


def test_any_other_rewrite_is_refused():
    with pytest.raises(tilewright.TilewrightError, match=r"test_rewriting.py:\d+: ir_transform can keep a statement"):
        ir_transform(marked.body, None, lambda n: tirx.Evaluate(tirx.Call([tirx.StringImm("f")])), ["tirx.Evaluate"])
