"""Tables of points as scanners, people and spreadsheets save them: XYZ, ASC, TXT, CSV, TSV and PTS."""

import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from sumi_refiner.io._columns import names_each
from sumi_refiner.io._fields import (
    MARK,
    conventional_names,
    is_numeric,
    not_kept,
    to_columns,
    unnamed,
    with_attributes,
)
from sumi_refiner.io._records import check_exact, write_text_rows
from sumi_refiner.io._table import Table, with_point
from sumi_refiner.io.cloud import AXES, CHANNELS, MAX_POINTS, NORMALS, Cloud, check_limit
from sumi_refiner.io.objects import WIDEST_ROW
from sumi_refiner.io.precision import narrowed

_SAMPLE_LINES = 500
_SHORTEST_ROW = len("0 0 0\n")
_NOT_A_FLOAT = re.compile(r"(?<![^\s,;|])(?:0\d+|-?\d{16,})(?![^\s,;|])")  # 007, or a time in nanoseconds


class _Style(NamedTuple):
    suffix: str
    delimiter: str
    header: str | None  # what comes before the names


_STYLES = {
    style.suffix: style
    for style in [
        _Style(".xyz", " ", None),
        _Style(".asc", " ", None),
        _Style(".txt", " ", "# "),
        _Style(".csv", ",", ""),
        _Style(".tsv", "\t", ""),
        _Style(".pts", " ", None),
    ]
}
SUFFIXES = tuple(_STYLES)


def open_text(path: Path) -> TextIO:
    """UTF-8 or UTF-16. The bytes of any other encoding pass through to a result unchanged."""
    with path.open("rb") as stream:
        return path.open(encoding=json.detect_encoding(stream.read(4)), errors="surrogateescape")


def read(path: Path, columns: list[str] | None = None) -> Cloud:
    suffix = path.suffix.lower()
    if path.stat().st_size > MAX_POINTS * _SHORTEST_ROW:
        with path.open("rb") as raw:
            check_limit(sum(block.count(b"\n") for block in iter(lambda: raw.read(2**24), b"")))
    with open_text(path) as stream:
        sample = list(islice(stream, _SAMPLE_LINES))
        if any("\0" in line for line in sample):
            raise ValueError("it is not text; check its extension")
        if "".join(sample[:1]).lower().startswith("ncols"):
            raise ValueError("it is a raster of heights, not a table of points; export it as XYZ")
        table = Table(sample, columns, pts=suffix == ".pts")
        values = _plain_numbers(path, sample, table) or table.columns(chain(sample[table.start :], stream))
    if table.count is not None:
        check_exact(table.count, len(values[0]))
    if table.left_out:
        lines = ", ".join(map(str, table.left_out[:6])) + ", ..." * (len(table.left_out) > 6)
        warnings.warn(f"{path}: left out what is no point, on line {lines}", stacklevel=3)

    names = columns if columns and names_each(columns) and not table.names else table.names
    names = [names[i] if i < len(names) else "" for i in range(len(values))]
    others = [i for i, column in enumerate(values) if i not in table.axes and not _is_blank(column)]
    extra = [
        narrowed(values[i], (np.uint8, np.int32)) if is_numeric(values[i]) else values[i] for i in others
    ]
    labels = [names[i] or unnamed(i) for i in others]
    if not any(names[i] for i in others):
        first = 1 if suffix == ".pts" and len(others) in (1, 4, 7) else 0
        labels = ["intensity"] * first + conventional_names(extra[first:], labels[first:])
    points = np.stack([values[i] for i in table.axes], axis=1)
    if len(points) == 3 and table.width > WIDEST_ROW and not (table.names or columns):
        raise ValueError("it has three long rows, which may be x, y and z; save it with a row for each point")
    if len(points) > 10 and points[-1].all() and np.allclose(points[-1], points[:-1].sum(axis=0), 1e-5, 0):
        raise ValueError("its last row is the total of the others and not a point; delete it")
    header = None
    if table.names:
        header = next((mark for mark in ("# ", "//") if sample[table.start - 1].startswith(mark)), "")
    cloud = with_attributes(points, list(zip(labels, extra, strict=True)))
    return replace(cloud, decimal=True, layout=_Style(suffix, table.separator, header))


def write(path: Path, cloud: Cloud) -> list[str]:
    """Write each number with the fewest digits that read back the same."""
    suffix, columns = path.suffix.lower(), to_columns(cloud)
    style = _STYLES[suffix]
    if isinstance(cloud.layout, _Style) and cloud.layout.suffix == suffix:
        # A mark needs a header, and a header is worth keeping.
        style = cloud.layout if cloud.generated is None or cloud.layout.header is not None else style
    holds, lost = ["colours"], []
    if style.header is not None:
        holds.append(MARK)
    else:
        if cloud.generated is not None:
            del columns["generated"]
        if suffix == ".pts" and len(columns) > 3:
            name = next((name for name in columns if name.lower() == "intensity"), "intensity")
            leading = {axis: columns[axis] for axis in AXES} | {name: np.zeros(len(cloud.points), np.uint8)}
            columns = leading | {name: columns[name] for name in CHANNELS if name in columns} | columns
        understood = (*AXES, *CHANNELS, *NORMALS, "alpha", "intensity")
        if any(name not in understood and not re.fullmatch(r"column\d+", name) for name in columns):
            lost.append(f"the names of its columns ({' '.join(columns)})")
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="\n") as stream:
        if style.header is not None:
            stream.write(style.header + style.delimiter.join(_quoted(list(columns), style.delimiter)) + "\n")
        if suffix == ".pts":
            stream.write(f"{len(cloud.points)}\n")
        cells = [
            values if is_numeric(values) else np.array(_quoted(values, style.delimiter), object)
            for values in columns.values()
        ]
        write_text_rows(stream, cells, style.delimiter)
    return not_kept(cloud, holds, lost)


def _plain_numbers(path: Path, sample: list[str], table: Table) -> list[np.ndarray] | None:
    """The (N,) columns of a table of nothing but numbers, which numpy reads several times as fast."""
    start = "".join(sample[table.start :])
    if _NOT_A_FLOAT.search(with_point(start) if table.decimal_comma else start):
        return None
    with open_text(path) as stream, suppress(ValueError):
        lines = islice(stream, table.start, None)
        numbers = map(with_point, lines) if table.decimal_comma else lines
        rows = np.loadtxt(numbers, delimiter=table.separator.strip(" ") or None, comments=None, ndmin=2)
        if rows.shape[1] == table.width:
            return list(rows.T)
    return None


def _is_blank(column: np.ndarray) -> bool:
    return column.dtype.kind == "f" and np.isnan(column[0]) and np.isnan(column).all()


def _quoted(cells: Sequence | np.ndarray, delimiter: str) -> list[str]:
    needs_quotes = re.compile(r'^$|^[#%/]|["\s]' if delimiter == " " else rf'["\r\n{delimiter}]').search
    texts = ("" if cell != cell else str(cell) for cell in cells)  # NaN stands for an empty cell
    return ['"' + text.replace('"', '""') + '"' if needs_quotes(text) else text for text in texts]
