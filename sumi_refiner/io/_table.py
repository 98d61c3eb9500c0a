"""Working out a text table's separator, header and columns from its first lines."""

import csv
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from sumi_refiner.io.cloud import colour_runs, excerpt

SAMPLE_LINES = 500

_DELIMITERS = (";", "\t", "|", None, ",")  # None is any run of blanks; the earlier one wins a tie
_NUMBER = re.compile(r"[-+]?(?:(?:\d+(?:[.,]\d+)*\.?|[.,]\d+)(?:e[-+]?\d+)?|nan|inf|infinity)", re.I | re.A)
_GROUPED_INTEGER = re.compile(r"[-+]?(?:0|[1-9]\d{0,2}(?:,\d{3})*)")
_COMMENT = re.compile(r'[ \t"]*(?:#(?![A-Z/0]+[!?]|N/A)|//|%)')  # #DIV/0! is a spreadsheet's failed cell
_SUMMARY = re.compile(r'[ \t",;|]*(?:totals?|sum|mean|average)\b', re.I)
_UNITS = re.compile(r"[(\[].*?[)\]]")
_AXIS_WORDS = (
    ("x", "easting", "east"),
    ("y", "northing", "north"),
    ("z", "elevation", "elev", "height", "altitude", "depth"),
)
_COLOUR_WORDS = (("r", "red", "rf"), ("g", "green", "gf"), ("b", "blue", "bf"))
_OTHER_VECTORS = {"n", "normal", "normals", "norm", "sigma", "std", "error", "velocity", "pixel"}


@dataclass(frozen=True)
class Layout:
    delimiter: str | None
    first_row: int
    """How many lines come before the first point."""
    columns: list[int]
    """Where x, y and z are, then red, green and blue if the table has them."""
    promised: int | None
    """The count on the line before the first point."""
    decimal_comma: bool
    width: int | None
    """How many cells each row must have, where a missing one would move the others."""

    def may_be_point(self, line: str) -> bool:
        """False for an empty row, a comment, a repeated header, a row of totals or a closing remark."""
        if _is_comment(line) or _SUMMARY.match(line):
            return False
        cells = _split(line, self.delimiter)
        return any(i < len(cells) and _is_number(cells[i]) for i in self.columns)

    def for_numpy(self, line: str) -> str:
        if self.width is not None and len(line.partition("#")[0].split()) != self.width:
            raise ValueError
        if line.count('"') % 2:  # a label with a line break; numpy would read on to the next quote
            line = line.rstrip() + '"'
        if not self.decimal_comma:
            return line
        if self.delimiter == ",":
            return ",".join(f'"{cell.replace(",", ".")}"' for cell in _split(line, ","))
        return line.replace(",", ".")


def find_layout(lines: list[str], *, pts: bool) -> Layout:
    delimiter = max(_DELIMITERS, key=lambda delimiter: _numbers_found(lines, delimiter))
    table = [[] if _is_comment(line) else _split(line, delimiter) for line in lines]
    patterns = [tuple(i for i, cell in enumerate(cells) if _is_number(cell)) for cells in table]
    # From the end, so that a title with numbers in it loses a tie with a row.
    common = Counter(pattern for pattern in reversed(patterns) if len(pattern) >= 3).most_common(1)
    if not common:
        raise ValueError("it has no row with three numbers; save x, y and z in a column each")
    numeric = list(common[0][0])
    rows = [cells for cells, pattern in zip(table, patterns, strict=True) if list(pattern) == numeric]
    first_row = _first_row(table, patterns, numeric, len(rows[0]))
    if first_row + 1 < len(table) and _is_numbered_header(table[first_row], table[first_row + 1], delimiter):
        rows = [cells for cells in rows if cells is not table[first_row]]
        first_row += 1

    above = [line for line in lines[:first_row] if line.strip(' \t\n",;|')]
    count = above[-1].strip(" \t\n,;") if above else ""
    promised = int(count) if count.isdecimal() and len(count) < 19 else None
    columns = _named_columns(above, delimiter, rows[0]) or _unnamed_columns(rows, numeric, pts)
    cells = [row[i] for row in rows for i in columns if i < len(row)]
    width = len(rows[0]) if delimiter is None and len(numeric) == len(rows[0]) > 3 else None
    return Layout(delimiter, first_row, columns, promised, _has_decimal_comma(cells), width)


def _split(line: str, delimiter: str | None) -> list[str]:
    line = line[:4096]
    if delimiter is None:
        return [cell.strip('"') for cell in line.partition("#")[0].split()]
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _is_comment(line: str) -> bool:
    return _COMMENT.match(line) is not None


def _numbers_found(lines: list[str], delimiter: str | None) -> int:
    """How many numbers this delimiter finds in those of the sample's last lines where it finds three."""
    last = [line for line in lines if line.strip(' \t\n",;|')][-20:]
    counts = (sum(map(_is_number, _split(line, delimiter))) for line in last)
    return sum(count for count in counts if count >= 3)


def _first_row(
    table: list[list[str]], patterns: list[tuple[int, ...]], numeric: list[int], width: int
) -> int:
    """The first line shaped like a point, even a faulty one: that must be reported, not taken for a title."""
    return next(
        i
        for i, pattern in enumerate(patterns)
        if set(numeric[:3]) <= set(pattern)
        or (len(set(numeric) & set(pattern)) >= max(2, len(numeric) - 1) and len(table[i]) == width)
    )


def _is_numbered_header(cells: list[str], following: list[str], delimiter: str | None) -> bool:
    """pandas heads unnamed columns 0, 1, 2; a point in a table of decimals is not written that way."""
    names = [cell for cell in cells if cell]
    decimals = any("." in cell for cell in following) and sum(map(_is_number, following)) >= 3
    return delimiter == "," and decimals and names == [str(i) for i in range(len(names))]


def _named_columns(above: list[str], delimiter: str | None, row: list[str]) -> list[int] | None:
    """The columns according to the nearest line above the points that names the axes, if there is one."""
    for line in reversed(above):
        bare = _UNITS.sub("", line[:4096].lstrip("#/% ").lower())
        names = _split(re.sub(r"[,;]", " ", bare) if delimiter is None else bare, delimiter)
        words = [re.findall(r"[a-z]+|\d+", re.sub(r"points[:_]([012])", _axis_name, name)) for name in names]
        axes = [_find_column(words, choices) for choices in _AXIS_WORDS]
        if None in axes[:2] or axes[0] == axes[1]:
            continue
        filled = max(i for i, cell in enumerate(row) if cell) + 1
        if (
            len(names) < filled
            and all(cell.lstrip("-").isdigit() for cell in row[:filled])
            and delimiter == ","
        ):
            raise ValueError(
                f"its header names {len(names)} columns but its rows have {filled}, so commas may stand both "
                "between columns and in numbers; save it with semicolons or decimal points"
            )
        if delimiter is None and len(names) != len(row):  # a sentence, or names with spaces in them
            if [name for name in names if name in ("x", "y", "z")] in (["x", "y", "z"], []):
                continue
            raise ValueError(f"its header {excerpt(line)} does not give one word for each column; mend it")
        if axes[2] is None:
            raise ValueError(f"its header {excerpt(line)} names no z column; name the three axes x, y and z")
        colours = [_find_column(words, choices) for choices in _COLOUR_WORDS]
        return [i for i in (axes if None in colours else axes + colours) if i is not None]
    return None


def _axis_name(match: re.Match[str]) -> str:
    """ParaView calls the axes Points:0, Points:1 and Points:2."""
    return "xyz"[int(match[1])]


def _find_column(names: list[list[str]], choices: tuple[str, ...]) -> int | None:
    """The column whose name is one of `choices`, or else has one among its words, as in `pos_x`."""
    for choice in choices:
        matches = [i for i, words in enumerate(names) if choice in words and not _OTHER_VECTORS & set(words)]
        if matches:
            return min(matches, key=lambda i: len(names[i]))
    return None


def _unnamed_columns(rows: list[list[str]], numeric: list[int], pts: bool) -> list[int]:
    """The first three numbers, after any that counts the rows, and colours where only one reading fits."""
    values = np.array([[_as_float(row[i]) for i in numeric] for row in rows]).reshape(-1, len(numeric))
    whole = (values == np.rint(values)).all(axis=0)
    # Rising whole numbers before three decimals are ids. On a grid, y would be whole as well.
    if len(numeric) > 3 and whole[0] and not whole[1:4].any() and (np.diff(values[:, 0]) > 0).all():
        numeric, values = numeric[1:], values[:, 1:]
    runs = colour_runs(values[:, 3:])
    if pts and 1 in runs:  # after the intensity
        runs = [1]
    elif runs == [0, 1] and (values[:, 6] == 255).all():  # before an opaque alpha
        runs = [0]
    return numeric[:3] + (numeric[3 + runs[0] : 6 + runs[0]] if len(runs) == 1 else [])


def _as_float(cell: str) -> float:
    number = cell.replace(",", ".")
    return float(number) if number.count(".") <= 1 else np.nan


def _has_decimal_comma(cells: list[str]) -> bool:
    """Whether commas in these numbers mark decimals. Commas that may group thousands are refused."""
    with_comma = [cell for cell in cells if "," in cell]
    if not with_comma:
        return False
    integers = all(map(_GROUPED_INTEGER.fullmatch, cells)) and any(re.fullmatch(r"-?\d{3}", c) for c in cells)
    if integers or any("." in cell or cell.count(",") > 1 for cell in cells):
        raise ValueError(
            f"in numbers such as {excerpt(with_comma[0])}, a comma or point may group thousands; "
            "save it without thousands separators"
        )
    return True
