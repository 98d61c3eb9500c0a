"""A text table's separator, header and coordinates, from its first lines. What is not certain is refused."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from sumi_refiner.io._columns import axis_candidates, given_axes, without_units
from sumi_refiner.io.cloud import excerpt

COMMENT = re.compile(r'[ \t"]*(?:#(?![A-Z/0]+[!?]|N/A)|//|%)')  # #DIV/0! is a spreadsheet's failed cell
NUMBER = re.compile(r"[-+]?(?:(?:\d+(?:[.,]\d+)*\.?|[.,]\d+)(?:e[-+]?\d+)?|nan|inf|infinity)", re.I | re.A)

_COLMAP = "POINT3D_ID, X, Y, Z, R, G, B, ERROR, TRACK"
_SETTING = re.compile(r"\D+[:=]\s")  # Points: 40
_TWO_WORD_NAME = re.compile(r"(?i)(?<=\w\w) (?=(id|no|nr|number|name|field|stamp)\b)")


class Layout(NamedTuple):
    delimiter: str  # a blank stands for any run of blanks
    first_row: int  # how many lines come before the first point
    names: list[str]  # empty without a header
    axes: list[int]
    numeric: list[int]  # the columns that hold numbers
    width: int
    open_ended: bool  # whether rows may go on for any number of cells
    decimal_comma: bool
    promised: int | None  # the count on the line before the first point


def split_rows(lines: Iterable[str], delimiter: str, *, strict: bool = False) -> Any:
    """A `csv.reader` of the lines."""
    if delimiter == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def find_layout(lines: list[str], columns: list[str] | None, *, pts: bool) -> Layout:
    body = ["" if COMMENT.match(line) else line for line in lines]
    last = [line for line in body if line.strip(' \t\n",;|')][-20:]
    delimiter = max(";\t|, ", key=lambda mark: sum(len(_numbers(_cells(line, mark))) >= 3 for line in last))
    table = [_cells(line, delimiter) for line in body]
    table = [
        [] if _SETTING.match(line) and len(_numbers(cells)) < 2 else cells
        for line, cells in zip(body, table, strict=True)
    ]
    patterns = [_numbers(cells) for cells in table]
    # From the end, so that a title with numbers in it loses a tie with a row.
    common = Counter(pattern for pattern in reversed(patterns) if len(pattern) >= 3).most_common(1)
    if not common:
        raise ValueError("it has no row with three numbers; save x, y and z in a column each")
    numeric = common[0][0]
    rows = [cells for cells, pattern in zip(table, patterns, strict=True) if pattern == numeric]
    above, width = patterns.index(numeric), min(map(len, rows))

    headers = [_header_cells(line, delimiter) for line in lines[:above]]
    named = max((i for i, cells in enumerate(headers) if _mentions_axes(cells)), default=-1)
    names = headers[named] if named >= 0 else []
    # A faulty row must be reported, not taken for a title.
    first_row = next(
        i
        for i, found in enumerate(patterns)
        if i > named and (len(found) >= 3 or found == (0, 1) or (found and len(table[i]) == width))
    )
    if _is_pandas_header(table[first_row], rows[1:]):
        rows = [cells for cells in rows if cells is not table[first_row]]
        index = table[first_row].index("0")  # how many columns its index takes
        names = [""] * index + [*"xyz"] if index else []
        first_row += 1
    elif not names:
        title = next((cells for cells in table[:first_row][::-1] if cells or delimiter == " "), [])
        names = title if len(title) >= max(3, width - 1) and (delimiter != " " or len(title) <= width) else []

    colmap = any(_COLMAP in line for line in lines[:above])
    if colmap:
        names, width, numeric = ["id", "x", "y", "z", "r", "g", "b", "error", "track"], 9, numeric[:8]
    elif names:
        names = _aligned(names, rows, lines[above], delimiter, columns)
    axes = _axes(names, rows, numeric, columns, pts)
    count = next((" ".join(cells).strip() for cells in table[:first_row][::-1] if cells), "")
    if count.isdecimal() and named >= 0 and 0 not in axes and delimiter in lines[first_row - 1]:
        first_row, count = named + 1, ""  # an id, in a row with no coordinates
    return Layout(
        delimiter,
        first_row,
        names,
        axes,
        list(numeric),
        max(width, len(names)),
        open_ended=colmap or (columns is not None and delimiter == " "),
        decimal_comma=_has_decimal_comma([row[i] for row in rows for i in axes if i < len(row)]),
        promised=int(count) if count.isdecimal() and len(count) < 19 else None,
    )


def _cells(line: str, delimiter: str) -> list[str]:
    cells = [cell.strip() for cell in next(split_rows([line[:4096]], delimiter), [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _numbers(cells: list[str]) -> tuple[int, ...]:
    return tuple(i for i, cell in enumerate(cells) if NUMBER.fullmatch(cell))


def _header_cells(line: str, delimiter: str) -> list[str]:
    line = re.sub(r"(?i)^[#/%]+ *((columns|fields|format): *)?", "", line[:4096])
    if delimiter != " " and delimiter in line:
        return _cells(line, delimiter)
    return _cells(_TWO_WORD_NAME.sub("_", re.sub("[,;]", " ", without_units(line))), " ")


def _mentions_axes(cells: list[str]) -> bool:
    return all(axis_candidates(cells)[:2]) or {"x", "y", "z"} <= {cell[-1:].lower() for cell in cells}


def _is_pandas_header(cells: list[str], rows: list[list[str]]) -> bool:
    """pandas heads unnamed columns 0, 1, 2. A point in a table of decimals is not written that way."""
    names = cells[1:] if cells[0] == "" else cells
    if len(names) < 3 or names != [str(i) for i in range(len(names))] or not rows:
        return False
    if cells[0] and all(cell.lstrip("-").isdecimal() for row in rows for cell in row):
        raise ValueError("its first row, 0 1 2, may be a point or a header; put x, y and z in or above it")
    return True


def _aligned(
    names: list[str], rows: list[list[str]], first_line: str, delimiter: str, columns: list[str] | None
) -> list[str]:
    """A header's names, each above its column, or none if it is only a sentence."""
    width, numbers = min(map(len, rows)), len(_numbers(rows[0]))
    if len(names) == width - 1 and (first_line.startswith('"') or not NUMBER.fullmatch(rows[0][0])):
        return ["row", *names]  # R gives its row names no heading
    if len(names) == width or (len(names) > width and delimiter != " "):
        return names
    candidates = axis_candidates(names)
    if candidates == [[0], [1], [2]] and (len(names) > width or not _whole(rows, 0)):
        return names if len(names) < width else names[:3]
    if columns or (numbers == 3 and (not all(candidates) or candidates == sorted(candidates))):
        return []
    raise ValueError(
        f"its header {excerpt(' '.join(names))} has {len(names)} names but its rows have {width} cells; "
        "if its numbers have decimal commas save it with semicolons, or else pass their numbers, as in "
        "--columns 2,3,4"
    )


def _axes(
    names: list[str], rows: list[list[str]], numeric: tuple[int, ...], columns: list[str] | None, pts: bool
) -> list[int]:
    first, candidates = list(numeric[:3]), axis_candidates(names)
    if columns:
        if axes := given_axes(columns, names, len(rows[0])):
            return axes
        doubt = f"--columns {','.join(columns)} does not fit it"
    elif names:
        if all(len(found) == 1 for found in candidates):
            return [found[0] for found in candidates]
        axis, found = next(pair for pair in zip("xyz", candidates, strict=True) if len(pair[1]) != 1)
        doubt = f"its header names {'more than one' if found else 'no'} {axis} column"
    elif (
        len(first) < 3
        or first[2] - first[0] > 2
        or any(re.match(r"[-+.(]?\d", c) for c in rows[0][: first[0]])
    ):
        doubt = "it has no header, and does not start with three plain numbers"
    elif len(numeric) > 3 and not pts and _may_be_id(rows, first[0]):
        doubt = "it has no header, and its first column may be an id"
    else:
        return first
    seen = ", ".join(f"{i + 1}: {excerpt(cell)}" for i, cell in enumerate((names or rows[0])[:12]))
    starts = [0, 1] if len(numeric) > 3 else [0]
    choices = " or ".join("--columns " + ",".join(str(i + 1) for i in numeric[at : at + 3]) for at in starts)
    raise ValueError(f"{doubt}. Its columns are {seen}; say which hold x, y and z, as in {choices}")


def _whole(rows: list[list[str]], column: int) -> bool:
    cells = (row[column].replace(",", ".") for row in rows)
    return all(
        cell.count(".") < 2 and bool(NUMBER.fullmatch(cell)) and float(cell).is_integer() for cell in cells
    )


def _may_be_id(rows: list[list[str]], column: int) -> bool:
    """Whole numbers may be, unless they repeat and y and z are whole too, as in millimetres or voxels."""
    repeats = len({row[column] for row in rows}) < 0.9 * len(rows)
    # 5,041 cut at its decimal comma leaves 041, which is no coordinate.
    cut = any(re.fullmatch(r"0\d+", cell) for row in rows for cell in row[column + 1 : column + 6])
    x, y, z = (_whole(rows, column + step) for step in range(3))
    time = re.match(r"1\d{9}\b", rows[0][column]) is not None  # in seconds since 1970
    return time or (x and not (repeats and y and z and not cut))


def _has_decimal_comma(cells: list[str]) -> bool:
    """Whether commas in these numbers mark decimals. A mark that may group thousands is refused."""
    commas, points = ([cell for cell in cells if mark in cell] for mark in ",.")
    # 1,234 or 1.234 beside 999: with three decimals throughout, that would be written 999.000.
    grouped = any(re.fullmatch(r"-?\d{3}", cell) for cell in cells) and all(
        re.fullmatch(r"[-+]?(0|[1-9]\d{0,2}([.,]\d{3})*)", cell) for cell in cells
    )
    if (commas and points) or any(cell.count(",") > 1 for cell in commas) or (grouped and commas + points):
        raise ValueError(
            f"in numbers such as {excerpt((commas + points)[0])}, a comma or point may group thousands; "
            "save it without thousands separators"
        )
    return bool(commas)
