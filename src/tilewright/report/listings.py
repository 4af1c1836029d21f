"""Program text: Python beside CUDA, and the program after each pass."""

from __future__ import annotations

import itertools
import keyword
import linecache
import os
import re
from collections.abc import Iterator

from tilewright.diagnostics import Position
from tilewright.ir.traverse import walk
from tilewright.report.inspection import Inspection
from tilewright.report.markup import Markup, joined, line_key, section, tag

LONGEST_GAP = 25
"""Lines of a file that are shown although no statement comes from them."""

_C_WORDS = r"const|extern|unsigned|int|long|short|char|float|double|bool|void|for|if|else|while|return|break|continue"
_C_WORDS += r"|asm|volatile|namespace|struct|enum|class|TW_\w+|__(?:global|shared|restrict|grid_constant)__"
_TOKENS = r"(?P<comment>{}.*)|(?P<string>\"(?:\\.|[^\"\\])*\")|\b(?:(?P<word>{})|(?P<number>\d[\w.]*))\b"
_PYTHON = re.compile(_TOKENS.format("#", "|".join((*keyword.kwlist, r"T\.\w+"))))
_CUDA = re.compile(_TOKENS.format("//", _C_WORDS))


def _coloured(text: str, tokens: re.Pattern[str]) -> Iterator[str]:
    done = 0
    for token in tokens.finditer(text):
        yield from (text[done : token.start()], tag("span", token[0], class_=token.lastgroup))
        done = token.end()
    yield text[done:]


def _line(number: int, text: str, tokens: re.Pattern[str], at: Position | None, marks: str = "") -> Markup:
    code = tag("code", _coloured(text, tokens))
    return tag("div", tag("i", number), code, class_=f"line {marks}".strip(), data_at=line_key(at))


def sources(inspection: Inspection) -> Markup:
    linked = {(at.file, at.line) for _, at in inspection.lines if at}
    missed = {(remark.at.file, remark.at.line) for remark in inspection.remarks if remark.at and remark.missed}
    places = [inspection.program.at, *(stmt.at for stmt in walk(inspection.program.body))]
    python: list[Markup] = []
    for file in dict.fromkeys(at.file for at in places if at):
        python.append(tag("div", os.path.basename(file), class_="file"))
        text = linecache.getlines(file)
        for span in _spans(sorted({at.line for at in places if at and at.file == file})):
            shown = {number: text[number - 1].rstrip() for number in span if number <= len(text)}
            margin = min((len(line) - len(line.lstrip()) for line in shown.values() if line), default=0)
            for number, line in shown.items():
                marks = "linked " * ((file, number) in linked) + "missed" * ((file, number) in missed)
                python.append(_line(number, line[margin:], _PYTHON, Position(file, number), marks))
            python.append(tag("hr"))
    cuda = [_line(number, text, _CUDA, at) for number, (text, at) in enumerate(inspection.lines, 1)]
    return section(
        "Python and CUDA",
        "Choose a line on either side, or anywhere below, to see its counterparts.",
        tag("div", tag("div", python, class_="pane python"), tag("div", cuda, class_="pane cuda"), class_="pair"),
    )


def _spans(numbers: list[int]) -> Iterator[range]:
    start = numbers[0]
    for number, following in itertools.pairwise([*numbers, numbers[-1] + LONGEST_GAP + 1]):
        if following - number > LONGEST_GAP:
            yield range(start, number + 1)
            start = following


def stages(inspection: Inspection) -> Markup:
    buttons, texts, before = list[Markup](), list[Markup](), list[str]()
    for name, program in inspection.stages:
        lines, known = repr(program).splitlines(), set(before)
        if lines == before:
            buttons.append(tag("button", name, disabled="", title="changed nothing"))
            continue
        buttons.append(tag("button", name, data_shows=len(texts)))
        marked = (joined((tag("ins", line) if known and line not in known else line, "\n")) for line in lines)
        texts.append(tag("pre", marked, class_="pane"))
        before = lines
    return section(
        "The program after each pass",
        "Lines that a pass wrote are marked. Passes in grey changed nothing.",
        tag("div", tag("nav", buttons), tag("div", texts, class_="choices"), class_="chooser passes"),
    )
