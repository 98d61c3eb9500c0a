"""A report as text: a title, a row for each category, the averages, and a line for each convention."""

from collections.abc import Sequence

from tabulate import SEPARATING_LINE, tabulate

Row = list[str]


def report(
    title: str,
    headings: Row,
    categories: Sequence[Row],
    averages: Sequence[Row],
    lines: Sequence[tuple[str, str]],
) -> str:
    rows = [[_printable(cell) for cell in row] for row in (*categories, *averages)]
    table = tabulate(
        [*rows[: len(categories)], SEPARATING_LINE, *rows[len(categories) :]],
        headings,
        colalign=["left", *["right"] * (len(headings) - 1)],
        disable_numparse=True,  # A category named 007 or 1e3 is text.
    )
    return "\n".join(
        [_printable(title), "", table, "", *(f"{name}: {_printable(text)}" for name, text in lines)]
    )


def _printable(name: str) -> str:
    """A folder's name must not move the cursor or start a row of its own."""
    return name if name.isprintable() else ascii(name)
