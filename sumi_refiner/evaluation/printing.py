"""A report as text, Markdown or LaTeX: a title, grids of figures, and a line for each convention.

Names come from users' files and folders, and stay plain text in each.
"""

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from tabulate import SEPARATING_LINE, tabulate

Row = list[str]
Lines = Sequence[tuple[str, str]]

_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        **{sign: f"{{{sign}}}" for sign in "[*"},  # At the start of a row, these would extend the \\ before.
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


class Grid(NamedTuple):
    """Rows of a name and its figures. `best` has the (row, column) of each figure to stress."""

    title: str
    headings: Row
    rows: Sequence[Row]
    best: Collection[tuple[int, int]] = ()
    averages: int = 0  # Of the last rows, which are set apart.

    def transposed(self, corner: str, averages: int) -> "Grid":
        headings, *rows = map(list, zip([corner, *self.headings[1:]], *self.rows, strict=True))
        return Grid(
            self.title, headings, rows, {(column - 1, row + 1) for row, column in self.best}, averages
        )


def as_text(grids: Sequence[Grid], lines: Lines) -> str:
    parts = []
    for grid in grids:
        rows = _set_apart([list(map(printable, row)) for row in grid.rows], grid, SEPARATING_LINE)
        parts += [printable(grid.title), _tabulated(list(map(printable, grid.headings)), rows, "simple")]
    return "\n\n".join([*parts, "\n".join(f"{printable(name)}: {printable(text)}" for name, text in lines)])


def as_markdown(grids: Sequence[Grid], lines: Lines) -> str:
    parts = []
    for grid in grids:
        rows = [
            [_markdown(row[0]), *figures]
            for row, figures in zip(grid.rows, _stressed(grid, "**{}**"), strict=True)
        ]
        parts += [
            f"### {_markdown(grid.title)}",
            _tabulated(list(map(_markdown, grid.headings)), rows, "pipe"),
        ]
    return "\n\n".join([*parts, "".join(f"- {_markdown(f'{name}: {text}')}\n" for name, text in lines)])


def as_latex(grids: Sequence[Grid], lines: Lines) -> str:
    """A float for each grid, shrunk if it is wider than the text. The conventions are comments."""
    parts = [r"% Needs \usepackage{booktabs,graphicx}."]
    parts += [f"% {printable(name)}: {printable(text)}" for name, text in lines]
    for grid in grids:
        rows = [
            " & ".join([_latex(row[0]), *figures]) + r" \\"
            for row, figures in zip(grid.rows, _stressed(grid, r"\textbf{{{}}}", _latex_figure), strict=True)
        ]
        parts += [
            "",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_latex(grid.title)}}}",
            r"\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(grid.headings) - 1)}}}",
            r"\toprule",
            " & ".join(map(_latex, grid.headings)) + r" \\",
            r"\midrule",
            *_set_apart(rows, grid, r"\midrule"),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    return "\n".join(parts) + "\n"


def printable(name: str) -> str:
    """A folder's name must not move the cursor or start a row of its own."""
    return name if name.isprintable() else ascii(name)


def _tabulated(headings: Row, rows: Sequence[Row | str], style: str) -> str:
    alignment = ["left", *["right"] * (len(headings) - 1)]
    # A category named 007 or 1e3 is text.
    return tabulate(rows, headings, style, colalign=alignment, disable_numparse=True)


def _set_apart(rows: list, grid: Grid, rule: str) -> list:
    return [*rows[: -grid.averages], rule, *rows[-grid.averages :]] if grid.averages else rows


def _stressed(grid: Grid, form: str, written: Callable[[str], str] = str) -> list[Row]:
    """Return each row's figures, with the best ones put into `form`."""
    return [
        [
            (form if (place, column) in grid.best else "{}").format(written(cell))
            for column, cell in enumerate(row[1:], 1)
        ]
        for place, row in enumerate(grid.rows)
    ]


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|~&$#]", r"\\\g<0>", printable(text))


def _latex(text: str) -> str:
    return re.sub(r"([-',])(?=\1)", r"\1{}", printable(text).translate(_LATEX))  # Pairs would be ligatures.


def _latex_figure(figure: str) -> str:
    return re.sub(r"-(?=\d)", "$-$", figure.replace("%", r"\%"))
