"""Tables of points as scanners, people and spreadsheets save them: XYZ, TXT, CSV and PTS."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from sumi_refiner.io._table import SAMPLE_LINES, Layout, find_layout
from sumi_refiner.io.cloud import MAX_POINTS, Cloud, as_colours, check_limit, check_whole, excerpt

_SHORTEST_ROW = len("0 0 0\n")
_ROWS_A_WRITE = 50_000


def read(path: Path) -> Cloud:
    if path.stat().st_size > MAX_POINTS * _SHORTEST_ROW:
        with path.open("rb") as raw:
            check_limit(sum(block.count(b"\n") for block in iter(lambda: raw.read(2**24), b"")))
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        sample = list(islice(stream, SAMPLE_LINES))
        if any("\0" in line for line in sample):
            raise ValueError("it is not UTF-8 text; save it as UTF-8, or check its extension")
        layout = find_layout(sample, pts=path.suffix.lower() == ".pts")
        rows = _Rows(chain(sample[layout.first_row :], stream), layout)
        try:
            values = np.loadtxt(
                rows,
                delimiter=layout.delimiter,
                usecols=layout.columns,
                quotechar='"',
                comments=None,
                ndmin=2,
            )
        except ValueError as error:
            raise ValueError(
                f"line {rows.number}, {excerpt(rows.line)}, does not hold numbers as the other rows do; "
                "mend or delete it"
            ) from error
    check_whole(rows.promised, len(values))
    colours = as_colours(values[:, 3:]) if values.shape[1] > 3 else None
    return Cloud(np.ascontiguousarray(values[:, :3]), colours)


def write(path: Path, cloud: Cloud) -> None:
    """Write each coordinate with the fewest digits that read back as the same float64."""
    suffix, columns = path.suffix.lower(), cloud.columns()
    if suffix in (".xyz", ".pts"):  # their readers know columns by position alone
        columns.pop("generated", None)
    values = list(columns.values())
    if suffix == ".pts" and cloud.colours is not None:
        values.insert(3, np.zeros(len(cloud.points), np.uint8))  # the intensity
    header = {
        ".xyz": "",
        ".pts": f"{len(cloud.points)}\n",
        ".txt": f"# {' '.join(columns)}\n",
        ".csv": f"{','.join(columns)}\n",
    }[suffix]
    row_format = ("," if suffix == ".csv" else " ").join(["%r"] * len(values)) + "\n"
    with path.open("w", encoding="utf-8", newline="\n") as stream:
        stream.write(header)
        for start in range(0, len(cloud.points), _ROWS_A_WRITE):
            rows = zip(*(column[start : start + _ROWS_A_WRITE].tolist() for column in values), strict=True)
            stream.writelines(map(row_format.__mod__, rows))


class _Rows:
    """The lines that hold points, as numpy can parse them. It remembers the latest, for the error."""

    def __init__(self, lines: Iterable[str], layout: Layout) -> None:
        self.lines, self.layout = lines, layout
        self.number, self.line = layout.first_row, ""
        self.promised = layout.promised or 0

    def __iter__(self) -> Iterator[str]:
        layout = self.layout
        for line in self.lines:
            self.number, self.line = self.number + 1, line
            start = line.lstrip(' \t",;|')[:1]
            if not (start.isdigit() or start == "-") and not layout.may_be_point(line):
                continue
            if layout.promised is not None and line.strip().isdecimal():
                self.promised += int(line)  # a PTS file has a count before each of its scans
                continue
            yield layout.for_numpy(line)
