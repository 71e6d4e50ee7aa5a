"""A table, and its CSV, Markdown and LaTeX forms. Whatever a name contains, it stays text in each."""

import csv
import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from copt_service.reports.statistics import Estimate

Cell = str | int | float | Estimate | None

_LATEX = {ord(sign): f"\\{sign}" for sign in "&%$#_{}"} | str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row these would be read as arguments of the line break or rule before.
        "[": "{[}",
        "*": "{*}",
    }
)


def printable(text: str) -> str:
    """`text` on one line, without control characters."""
    return "".join(sign if sign.isprintable() else " " for sign in text)


def show(cell: Cell) -> str:
    """A cell as people read it."""
    if isinstance(cell, Estimate):
        parts = [_number(part, like=cell.value) for part in cell if part is not None]
        return parts[0] if len(parts) == 1 else "{} [{}, {}]".format(*parts)
    if isinstance(cell, float):
        return _number(cell, like=cell)
    if isinstance(cell, int):
        return f"{cell:,}"
    return "–" if cell is None else printable(cell)


def _number(value: float, like: float) -> str:
    if math.isinf(value):
        return "not reached"
    size = abs(like)
    return format(value, ".3g" if size >= 1e12 else "z,.0f" if size >= 100 else "z.1f" if size >= 10 else "z.2f")


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    caption: str
    columns: list[str]
    rows: list[list[Cell]]

    @property
    def numeric(self) -> list[bool]:
        return [not any(isinstance(row[i], str) for row in self.rows) for i in range(len(self.columns))]

    @property
    def lines(self) -> list[list[str]]:
        """The heading and the rows as text."""
        return [list(map(printable, self.columns)), *(list(map(show, row)) for row in self.rows)]

    def csv(self) -> str:
        """Numbers at full precision, and each interval as two further columns."""
        wide = [any(isinstance(row[i], Estimate) for row in self.rows) for i in range(len(self.columns))]
        heading = [(name, f"{name} low", f"{name} high") for name in self.columns]
        rows: list[Sequence[object]] = [heading, *self.rows]
        text = io.StringIO()
        for row in rows:
            parts = [cell if isinstance(cell, tuple) else (cell, None, None) for cell in row]
            cells = [cell for part, three in zip(parts, wide, strict=True) for cell in part[: 3 if three else 1]]
            csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerow(map(_inert, cells))
        return text.getvalue()

    def markdown(self) -> str:
        def escape(text: str) -> str:
            text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
            return re.sub(r"[\\`*_|$~\[]", r"\\\g<0>", text)

        heading, *rows = [[escape(text) for text in line] for line in self.lines]
        rule = ["--:" if numeric else ":--" for numeric in self.numeric]
        return "".join(f"| {' | '.join(line)} |\n" for line in (heading, rule, *rows))

    def latex(self) -> str:
        """A `tabular` for the booktabs package."""
        heading, *rows = [" & ".join(text.translate(_LATEX) for text in line) + r" \\" for line in self.lines]
        begin = r"\begin{tabular}{" + "".join("r" if numeric else "l" for numeric in self.numeric) + "}"
        return "\n".join([begin, r"\toprule", heading, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


def _inert(cell: object) -> object:
    """Spreadsheets run text that starts like a formula, unless an apostrophe comes first."""
    if isinstance(cell, str):
        text = printable(cell)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return "not reached" if cell == math.inf else cell
