"""A table with its title and notes, laid out for the terminal, as Markdown or as LaTeX."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.cells import cell_len

# An underscore inside a word is not markup, and names such as bert_tiny read better with it left alone.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
_LIST_MARKER = re.compile(r"^( *\d*)([-+.)])(?= |$)")
# Beside TeX's own characters: those that its usual font draws as others, and those that \\ takes as options.
_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\`{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r'\texttt{"}',
    "[": "{[}", "*": "{*}",
}  # fmt: skip
# pdfLaTeX has these only in formulas, and papers name their settings with them.
_SYMBOLS = (
    "±pm ×times ≤leq ≥geq αalpha βbeta γgamma δdelta εepsilon ζzeta ηeta θtheta ιiota κkappa λlambda μmu νnu "
    "ξxi πpi ρrho σsigma τtau υupsilon φphi χchi ψpsi ωomega "
    "ΓGamma ΔDelta ΘTheta ΛLambda ΠPi ΣSigma ΦPhi ΩOmega"
)
_LATEX |= {symbol[0]: f"$\\{symbol[1:]}$" for symbol in _SYMBOLS.split()}


class Cell(NamedTuple):
    text: str = ""
    number: float | None = None  # What the cell sorts by, when not by its text.
    is_best: bool = False


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str]

    @property
    def numeric(self) -> list[bool]:
        return [any(cell.number is not None for cell in column) for column in zip(*self.rows, strict=True)]


def printable(text: str) -> str:
    """Spell out control characters, which could move a terminal's cursor or break a row in two."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def as_terminal(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Padded here, not by rich.table, which takes seconds over a thousand rows and cuts cells to fit."""
    blocks: list[Iterable[str]] = []
    for table in tables:
        header, *rows = _aligned(table, printable)
        rule = ["─" * cell_len(cell) for cell in header]
        grid = ["  ".join(cells).rstrip() for cells in (header, rule, *rows)]
        blocks += [map(printable, (table.title, table.caption)), grid, map(printable, table.notes)]
    return "\n\n".join(filter(None, map("\n".join, [*blocks, map(printable, notes)])))


def as_markdown(tables: Sequence[Table], notes: Sequence[str]) -> str:
    blocks = []
    for table in tables:
        header, *rows = _aligned(table, _escape)
        rule = [
            "-" * (cell_len(cell) - 1) + (":" if numeric else "-")
            for cell, numeric in zip(header, table.numeric, strict=True)
        ]
        grid = "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
        blocks += [f"## {_escape(table.title)}", _escape(table.caption), grid, _bullets(table.notes)]
    if notes:
        blocks += ["## Folders that could not be read", _bullets(notes)]
    return "\n\n".join(filter(None, blocks))


def as_latex(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """To be input into a paper. The notes become comments."""
    lines = [r"% Needs \usepackage{booktabs}."]
    for table in tables:
        header, *rows = (
            " & ".join(cells) + r" \\"
            for cells in (
                [_as_tex(Cell(text)) for text in table.header],
                *(map(_as_tex, row) for row in table.rows),
            )
        )
        lines += [
            r"\begin{table}[t]",
            r"\centering",
            rf"\caption{{{_as_tex(Cell(f'{table.title}. {table.caption}'))}}}",
            rf"\begin{{tabular}}{{{''.join('r' if numeric else 'l' for numeric in table.numeric)}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}",
            r"\end{table}",
            *map(_comment, table.notes),
        ]
    return "\n".join([*lines, *map(_comment, notes)])


def _as_tex(cell: Cell) -> str:
    text = "".join(_LATEX.get(char, char) for char in printable(cell.text))
    text = re.sub("-(?=-)", "-{}", text)  # Two would become a dash.
    if cell.number is not None and text.startswith("-"):
        text = f"$-${text[1:]}"
    return rf"\textbf{{{text}}}" if cell.is_best else text


def _comment(note: str) -> str:
    return "% " + printable(note).replace("^^", "^ ^")  # To TeX, ^^M is the end of a line.


def _escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def _bullets(notes: Sequence[str]) -> str:
    return "\n".join("- " + _LIST_MARKER.sub(r"\1\\\2", _escape(note)) for note in notes)


def _aligned(table: Table, escape: Callable[[str], str]) -> list[tuple[str, ...]]:
    """The header and the rows, padded by display width: numbers to the right, text to the left."""
    columns = []
    for index, numeric in enumerate(table.numeric):
        texts = [escape(table.header[index]), *(escape(row[index].text) for row in table.rows)]
        width = max(2, *map(cell_len, texts))
        padded = [(" " * (width - cell_len(text)), text) for text in texts]
        columns.append([gap + text if numeric else text + gap for gap, text in padded])
    return list(zip(*columns, strict=True))
