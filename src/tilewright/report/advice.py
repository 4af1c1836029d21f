"""What to change, where the compiler fell back or an access is slow."""

from __future__ import annotations

import re

from tilewright.diagnostics import Remark
from tilewright.ir.buffers import Scope
from tilewright.report.accesses import Access

_ALIGN = "pad or align the tensor so that rows and tiles start on multiples of 16 bytes"

# The first pattern that is found in "topic: message" gives the advice.
_ADVICE = {
    r"16 bytes apart|16-byte boundary": _ALIGN,
    r"converts its elements": "load the tile in the tensor's own dtype, and convert it afterwards",
    r"not contiguous": "make the tile's last dimension the tensor's last",
    r"^product: .*warpgroups": "use a multiple of 128 threads, and give each 128 a multiple of 64 rows by 8 columns",
    r"^product: .*K is": "round the tile's K up to that multiple; past the tensor's edge it is filled with zeros",
    r"^product: .*transpose_B": "store the right operand as N x K, and pass transpose_B=True",
    r"^product: .*without tensor cores": "use float16, bfloat16 or int8 operands, and at least 32 threads",
    r"^pipeline: .*serially": "fill whole shared tiles in the loop, from tensors that the kernel does not write",
    r"^pipeline: .*room": "use fewer threads or a smaller accumulator",
    r"^pipeline: .*not loaded by TMA": "load it with one T.copy, from an address that needs only indices and scalars",
    r"^layout": "index a fragment in one way in all its loops, or make it a shared buffer",
    r"^barrier": "let every thread run the loop, and put the condition inside it",
    r"^registers|^overlap: .*registers": "use smaller tiles or more threads",
    r"^schedule": "use smaller tiles or fewer stages",
}


def for_remark(remark: Remark) -> str | None:
    text = f"{remark.topic}: {remark.message}"
    return next((fix for pattern, fix in _ADVICE.items() if remark.missed and re.search(pattern, text)), None)


def for_access(access: Access) -> str | None:
    if not access.flaw:
        return None
    if access.how.startswith("cp.async"):
        return _ALIGN if access.scope is Scope.GLOBAL else None
    if access.scope is Scope.SHARED:
        padding = "one element" if "single" in access.how else "16 bytes"
        return f"let neighbouring threads go along the rows of {access.name}, or lengthen each row by {padding}"
    if "single" in access.how:
        return (
            f"let neighbouring threads go along the last dimension of {access.name}, through a shared tile if need be"
        )
    return "pass the tile through shared memory"
