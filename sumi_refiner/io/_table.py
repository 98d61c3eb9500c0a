"""Text tables. A row with a digit where a coordinate belongs is a point, or is refused by its number."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from statistics import mode

import numpy as np

from sumi_refiner.io._columns import find_axes
from sumi_refiner.io.cloud import excerpt

_NUMBER = re.compile(r"\s*[-+]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)\s*", re.I | re.A)
_COMMENT = re.compile(r'[ \t"]*(#(?![A-Z/0]+[!?]|N/A)|//|%)')  # #DIV/0! is a spreadsheet's failed cell
_NAME = re.compile(r'(?i)"[^"]*"?|point +(?:id|no|number)\b|scalar field|[^\s,;"]+(?: +[(\[].*?[)\]])?')
_SUMMARY = re.compile(r"\W*((grand )?total|sum|mean|average|median|count|min|max|std\.? ?(dev)?)\W*$", re.I)
_MISSING = re.compile(r"^ *(|-|n/?a|null|none|#.*[!?a]|-?nan\(\w*\)|-?1\.#\w+) *$", re.I | re.M)
_COLMAP = ["POINT3D_ID", "X", "Y", "Z", "R", "G", "B", "ERROR"]
_DIALECTS = {mark: csv.reader([], delimiter=mark, skipinitialspace=True).dialect for mark in ";\t|, "}
_BARE = ' \t\n",;|'  # all that an empty row holds


class Table:
    """The separator, the header and the columns of x, y and z, as a table's first `lines` show them."""

    def __init__(self, lines: list[str], columns: list[str] | None, *, pts: bool) -> None:
        body = ["" if _COMMENT.match(line) else line.rstrip(_BARE) for line in lines]
        last = list(filter(None, body))[-20:]
        self.separator = max(_DIALECTS, key=lambda s: sum(len(_numbers(_cells(row, s))) > 2 for row in last))
        table = [_cells(line, self.separator) if line else [] for line in body]
        shapes = list(map(_numbers, table))
        self.numeric = numeric = mode([shape for shape in reversed(shapes) if len(shape) > 2] or [()])
        if not numeric:
            raise ValueError("it has no row with three numbers (thousands separators are not understood)")
        rows = [cells for cells, shape in zip(table, shapes, strict=True) if shape == numeric]
        first, width, blanks = shapes.index(numeric), min(map(len, rows)), self.separator == " "
        headers = {i: names for i in range(first) if (names := _header(lines[i], self.separator))}
        below = range(max(headers, default=-1) + 1, first + 1)
        # Two of three numbers are enough, so that a faulty first row does not pass for a title.
        start = next(i for i in below if len({*shapes[i]} & {*numeric[:3]}) + (len(table[i]) <= width) > 2)
        self.start, self.left_out = start, [i + 1 for i in below if i < start and len(shapes[i]) > 1]
        above = next(filter(None, reversed(table[:start])), [])
        self.count = int(above[0]) if re.fullmatch(r"\d{1,18}", " ".join(above)) else None

        header = headers.get(below.start - 1, [])
        if header[:8] == _COLMAP:
            header, width, self.numeric = _COLMAP, 8, numeric[:8]
        elif len(header) == width - 1 and lines[first].startswith('"'):  # R gives its row names no heading
            header = ["row", *header]
        names = header or ([] if _numbers(above) or (blanks and not body[start - 1]) else above)
        fits = len(names) == width or (len(names) > width and not blanks)
        self.names, self.width = (names, len(names)) if fits else ([], width)
        from_pandas = re.fullmatch(r" ?0 1 2( 3( \d+)*)?", " ".join(table[start]))
        lone_remark = len(table[start]) > max(map(len, rows[1:] or rows)) == len(numeric)
        if not header and (from_pandas or lone_remark):
            raise _faulty(start + 1, lines[start], "may be a heading and not a point")
        self.axes = self._axes(header, rows, columns, pts)
        cells = [row[i].strip(" -") for row in table[start:] for i in _numbers(row) if i in self.axes]
        self.decimal_comma = "," in "".join(cells)
        # 1,234 or 1.234 beside 999: with three decimals throughout, that would be written 999.000.
        grouped = all(re.fullmatch(r"0|[1-9]\d{0,2}([.,]\d{3})?", cell) for cell in cells)
        if grouped and 3 in map(len, cells) and max(map(len, cells)) > 3:
            raise ValueError("its commas or points may group thousands; save it without thousands separators")

    def _axes(self, header: list[str], rows: list[list[str]], columns: list[str] | None, pts: bool) -> list:
        first, more = list(self.numeric[:3]), len(self.numeric) > 3
        leading = (float(row[first[0]].replace(",", ".")) for row in rows)
        if columns or self.names:
            found = [places[0] for places in find_axes(self.names, columns) if len(places) == 1]
            if len(set(found)) == 3 and max(found) < self.width:
                return found
            doubt = "--columns does not fit" if columns else "its header does not name x, y and z once each"
        elif header and (named := find_axes(header)) != ([[0], [1], [2]] if more else sorted(named)):
            doubt = f"its header, {excerpt(' '.join(header))}, does not have one name for each column"
        elif first[2] - first[0] > 2 or any(re.match(r"[-+.(]?\d", cell) for cell in rows[0][: first[0]]):
            doubt = "it does not start with three plain numbers"
        elif more and not pts and all(value.is_integer() or value > 1e9 for value in leading):
            doubt = "its first column may be an id or a time, or decimal commas may split its numbers"
        else:
            return first
        seen = ", ".join(f"{i + 1}: {excerpt(cell)}" for i, cell in enumerate((self.names or rows[0])[:12]))
        choices = (",".join(str(i + 1) for i in self.numeric[at : at + 3]) for at in range(1 + more))
        options = " or ".join(f"--columns {choice}" for choice in choices)
        raise ValueError(f"{doubt}. Its columns are {seen}; say which hold x, y and z, as in {options}")

    def columns(self, lines: Iterable[str]) -> list[np.ndarray]:
        """An (N,) array for each column and one for remarks, from the `lines` that follow `start`."""
        rows, blocks = self._points(lines), []
        while block := list(islice(rows, 2000)):  # larger ones only keep the garbage collector busy
            blocks.append([self._typed(cells) for cells in zip(*block, strict=True)])
        return [np.concatenate(parts) for parts in zip(*blocks, strict=True)] or [np.empty(0)] * self.width

    def _points(self, lines: Iterable[str]) -> Iterator[list]:
        (x, y, z), width, end = self.axes, self.width, max(self.numeric[-1], *self.axes) + 1
        parse = (lambda cell: float(with_point(cell))) if self.decimal_comma else float
        numbered, last = 0 in self.numeric and 0 not in self.axes, (0, "", ["0"])
        for number, line in enumerate(lines, self.start + 1):
            cells = _cells(line, self.separator)
            row: list = [*cells, ""]
            if len(cells) != width:
                row = [*cells[:width], *[""] * (width - len(cells)), " ".join(cells[width:]).strip()]
            try:
                if len(cells) < end or (row[-1] and self.names != _COLMAP and _NUMBER.fullmatch(cells[end])):
                    raise ValueError("with a number too few or too many, the others may have changed column")
                if numbered and not row[0].isdecimal() and (_COMMENT.match(line) or _SUMMARY.match(row[0])):
                    raise ValueError("no id")
                row[x], row[y], row[z] = parse(row[x]), parse(row[y]), parse(row[z])
                last = number, line, cells
                yield row
            except ValueError:
                text, held = line.strip(_BARE), "".join(cells[min(self.axes) : max(self.axes) + 1])
                if self.count is not None and text.isdecimal():  # a PTS file has a count before each scan
                    self.count += int(text)
                elif text and not _COMMENT.match(line):
                    if re.search(r"\d", held) or _header(line, self.separator) not in ([], self.names):
                        raise _faulty(number, line, "is not a point like the rows beside it") from None
                    self.left_out.append(number)
        if any(map(_SUMMARY.match, last[2])) or (numbered and not re.search(r"\d", last[2][0])):
            raise _faulty(*last[:2], "may be a total and not a point")

    def _typed(self, cells: Sequence) -> np.ndarray:
        """A column as numbers if that changes none of them, as it would 007, and otherwise as text."""
        if isinstance(cells[0], float) or not any(cells):
            return np.array(cells) if cells[0] != "" else np.full(len(cells), np.nan)
        text = "\n".join(cells)
        if "_" not in text and not re.search(r"\n *(0\d|\d{20})", f"\n{text}"):
            with suppress(ValueError, OverflowError):
                return np.array(cells, np.int64)
            with suppress(ValueError):
                text = _MISSING.sub("nan", text)
                return np.array((with_point(text) if self.decimal_comma else text).split("\n"), np.float64)
        return np.array(cells, object)


def _faulty(number: int, line: str, fault: str) -> ValueError:
    return ValueError(f"line {number}, {excerpt(line)}, {fault}; mend or delete it")


def with_point(cell: str) -> str:
    """A decimal comma as a point. A point among such commas may group thousands, so it spoils the number."""
    return cell.replace(".", "!").replace(",", ".")


def _cells(line: str, separator: str) -> list[str]:
    if '"' not in line:  # several times as fast
        return line.rstrip("\n").split(separator.strip(" ") or None)
    line = line.strip().replace("\t", " ") if separator == " " else line.rstrip("\n")
    return next(csv.reader([line], _DIALECTS[separator]))


def _numbers(cells: list[str]) -> tuple[int, ...]:
    return tuple(i for i, cell in enumerate(cells) if _NUMBER.fullmatch(cell))


def _header(line: str, separator: str) -> list[str]:
    """The names in a line or a comment, if it speaks of the axes."""
    line = re.sub(r"(?i)^[#/%]+ *((columns|fields|format): *)?", "", line).rstrip(_BARE)
    names = _cells(line, separator) if separator != " " and separator in line else _NAME.findall(line)
    names = [name.strip(' "') for name in names]
    return names if all(find_axes(names)[:2]) or {*"xyz"} <= {name[-1:].lower() for name in names} else []
