"""Makes a failing script smaller, by edits to its text that keep it failing for the same cause."""

import ast
import re
from dataclasses import replace

_PLAINER = (
    (r", (policy=[\w.]+|disable_tma=True|reverse=True|clear=False)", ""),
    (r"T\.Pipelined\((.*), num_stages=\d\)", r"T.serial(\1)"),
    (r"T\.(vectorized|unroll)\(", "T.serial("),
    (r"T\.Kernel\(\w+", "T.Kernel(1"),
)


def shrink(script, still_fails):
    """`still_fails` must say no to a script that is no longer valid as written."""
    skipped, progress = 0, False
    while True:
        for number, smaller in enumerate(_smaller(script)):
            if number >= skipped and still_fails(smaller):
                script, skipped, progress = smaller, number, True
                break
        else:
            if not progress:
                return script
            skipped, progress = 0, False


def _smaller(script):
    lines = script.body
    for start in range(len(lines) - 1, 0, -1):
        end = next((n for n in range(start + 1, len(lines)) if _indent(lines[n]) <= _indent(lines[start])), len(lines))
        yield replace(script, body=(*lines[:start], *lines[end:]))
        if inner := [line[4:] for line in lines[start + 1 : end]]:
            if loop := re.match(r"\s*for (k\d+) in", lines[start]):
                inner = [re.sub(rf"\b{loop[1]}\b", "0", line) for line in inner]
            yield replace(script, body=(*lines[:start], *inner, *lines[end:]))
    for number, line in enumerate(lines):
        for plainer in _plainer(line):
            yield replace(script, body=(*lines[:number], plainer, *lines[number + 1 :]))
    for config in script.configs:
        yield replace(script, configs=tuple(other for other in script.configs if other != config))


def _indent(line):
    return len(line) - len(line.lstrip())


def _plainer(line):
    """The line without an option, or with an operand in the place of an operation in the value that it stores."""
    yield from (changed for old, new in _PLAINER if (changed := re.sub(old, new, line)) != line)
    if not re.match(r"\s*\w+\[.*\] \S?= ", line):
        return
    margin, text = line[: _indent(line)], line.lstrip()
    nodes = [ast.parse(text).body[0].value]
    for node in nodes:
        # A remainder keeps sums exact, so it stays.
        if isinstance(node, ast.Subscript) or isinstance(getattr(node, "op", None), ast.Mod):
            continue
        operands = [x for x in ast.iter_child_nodes(node) if isinstance(x, ast.BinOp | ast.Call | ast.Subscript)]
        nodes += operands
        for operand in operands:
            kept = text[operand.col_offset : operand.end_col_offset]
            yield margin + text[: node.col_offset] + kept + text[node.end_col_offset :]
