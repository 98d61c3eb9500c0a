"""The rows of a text table that numpy cannot take whole: with labels, gaps, decimal commas or totals."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from sumi_refiner.io._table import COMMENT, NUMBER, Layout, split_rows
from sumi_refiner.io.cloud import excerpt

# Numbers that a float would change: codes such as 007, and times in nanoseconds.
NOT_A_FLOAT = re.compile(r"(?<![^\s,;|])(?:0\d+|-?\d{16,})(?![^\s,;|])")

_BLOCK = 2000  # rows; more only keep the garbage collector busy
_MISSING = re.compile(r"|-|n/?a|null|none|#.*[!?a]|-?nan(\(\w*\))?|-?1\.#\w+", re.I)
_SUMMARY = re.compile(
    r"((grand |sub)?totals?|sum(me)?|mean|average|avg|median|count|m(in|ax)(imum)?|st(d|d?\.? ?dev))\W*", re.I
)


class Rows:
    """Every line is a point, or is certainly none, or is refused by its number."""

    def __init__(self, lines: Iterable[str], layout: Layout) -> None:
        self.layout, self.promised = layout, layout.promised
        self.summaries: list[int] = []
        self._line, self._labelled = "", 0 not in layout.numeric and 0 not in layout.axes
        self._reader = split_rows(map(self._uncommented, lines), layout.delimiter, strict=True)

    def columns(self) -> list[np.ndarray]:
        """An (N,) array for each column, and one more for whatever follows the last."""
        rows, blocks = self._points(), []
        try:
            while block := list(islice(rows, _BLOCK)):
                blocks.append([self._typed(cells) for cells in zip(*block, strict=True)])
        except csv.Error as error:
            raise self._faulty(*self._place(), "has a quote that is not closed") from error
        if not blocks:
            raise ValueError("it has no row that is a point; export it again")
        return [np.concatenate(parts) for parts in zip(*blocks, strict=True)]

    def _uncommented(self, line: str) -> str:
        self._line = line
        if line[0] in "0123456789-" or not COMMENT.match(line):
            return line
        cells = next(split_rows([line[:4096]], self.layout.delimiter))  # a label may start as a comment does
        fits = len(cells) == self.layout.width and all(NUMBER.fullmatch(cells[i]) for i in self.layout.axes)
        return line if self._labelled and fits else ""

    def _points(self) -> Iterator[list]:
        layout, (x, y, z) = self.layout, self.layout.axes
        parse = (lambda cell: float(with_point(cell))) if layout.decimal_comma else float
        remark, last = None, None
        for cells in filter(None, self._reader):
            if (
                cells[0][:1].isalpha()
                and not self._labelled
                and _SUMMARY.fullmatch(cells[0])
                and any(cells[1:])
            ):
                self.summaries.append(self._place()[0])
                continue
            try:
                row: list = [*cells, ""] if len(cells) == layout.width else self._fitted(cells)
                row[x], row[y], row[z] = parse(row[x]), parse(row[y]), parse(row[z])
            except ValueError:
                if self._skipped(cells):
                    continue
                if len(cells) == layout.width and all(_MISSING.fullmatch(cells[i]) for i in (x, y, z)):
                    row = [np.nan if i in (x, y, z) else cell for i, cell in enumerate([*cells, ""])]
                elif any(re.search(r"\d", cells[i]) for i in layout.numeric if i < len(cells)):
                    raise self._faulty(*self._place()) from None
                else:  # words may close a table, but not interrupt it
                    remark = remark or self._place()
                    continue
            if remark:
                raise self._faulty(*remark)
            last = cells, self._reader.line_num, self._line
            yield row
        if last and self._may_be_summary(last[0]):
            raise self._faulty(layout.first_row + last[1], last[2], "may be a total and not a point")

    def _may_be_summary(self, cells: list[str]) -> bool:
        """For the last row: whether it has a summary's word or, in any language, lacks the others' id."""
        numbered = not self._labelled and 0 not in self.layout.axes
        return (numbered and not NUMBER.search(cells[0])) or any(map(_SUMMARY.fullmatch, cells))

    def _fitted(self, cells: list[str]) -> list:
        """A row of another length, padded or with its tail joined, if no number can have changed column."""
        layout = self.layout
        numbers = max(*layout.numeric, *layout.axes) + 1
        short = len(cells) < numbers and layout.delimiter == " "
        long = len(cells) > layout.width and NUMBER.fullmatch(cells[numbers].strip())
        if short or (long and not layout.open_ended):
            raise ValueError
        last = layout.width - 1 if numbers < layout.width else layout.width
        row = [*cells[:last], layout.delimiter.join(cells[last:]).strip(layout.delimiter)]
        return row + [""] * (layout.width + 1 - len(row))

    def _skipped(self, cells: list[str]) -> bool:
        """True for an empty row, a repeated header, and the count before each scan of a PTS file."""
        filled = [cell.strip() for cell in cells if cell.strip()]
        if self.promised is not None and len(filled) == 1 and filled[0].isdecimal():
            self.promised += int(filled[0])
            return True
        return not filled or filled == [name for name in self.layout.names if name]

    def _typed(self, cells: Sequence) -> np.ndarray:
        """A column as numbers where that changes none of them, and otherwise as text."""
        if isinstance(cells[0], float):
            return np.array(cells, np.float64)
        if not any(cells):
            return np.full(len(cells), np.nan)
        numbers = [with_point(cell) for cell in cells] if self.layout.decimal_comma else cells
        joined = " ".join(numbers)
        if re.search(rf"\n(.*{re.escape(self.layout.delimiter)}){{2}}.*\d", joined):
            raise ValueError(f"it has a quote above line {self._place()[0]} that takes in rows; remove it")
        try:
            if "_" in joined or NOT_A_FLOAT.search(joined):  # Python reads 1_2 as 12
                whole = np.array(numbers, np.int64)
                return whole if list(map(str, whole)) == list(numbers) else np.array(cells, object)
            try:
                return np.array(numbers, np.float64)
            except ValueError:
                return np.fromiter((np.nan if _MISSING.fullmatch(c) else float(c) for c in numbers), float)
        except (ValueError, OverflowError):
            return np.array(cells, object)

    def _place(self) -> tuple[int, str]:
        return self.layout.first_row + self._reader.line_num, self._line

    @staticmethod
    def _faulty(
        number: int, line: str, fault: str = "does not hold numbers as the other rows do"
    ) -> ValueError:
        return ValueError(f"line {number}, {excerpt(line)}, {fault}; mend or delete it")


def with_point(cell: str) -> str:
    """A decimal comma as a point. A point among such commas may group thousands, so it spoils the number."""
    return cell.replace(".", "!").replace(",", ".")
