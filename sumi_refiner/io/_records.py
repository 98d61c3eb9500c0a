"""The header lines and fixed-size rows that PLY and PCD files are both made of."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import BinaryIO, TextIO

import numpy as np

from sumi_refiner.io.cloud import check_whole, damaged, excerpt, undercounted

_LONGEST_HEADER = 2**20
_ROWS_A_WRITE = 50_000


def header_lines(stream: BinaryIO) -> Iterator[list[str]]:
    """Yield the words of each line that has any, the first in lower case, until the caller stops."""
    while stream.tell() < _LONGEST_HEADER and (line := stream.readline(_LONGEST_HEADER)):
        if words := line.decode("utf-8-sig", errors="replace").split():
            yield [words[0].lower(), *words[1:]]
    raise damaged("its header has no end")


def whole_number(word: str) -> int:
    if not (word.isascii() and word.isdigit() and len(word) < 19):
        raise damaged(f"{excerpt(word)} stands where a count should")
    return int(word)


def number_or_nan(word: str) -> float:
    """For a value that decides nothing, such as a normal that Windows printed as -1.#IND."""
    try:
        return float(word)
    except ValueError:
        return np.nan


def take_bytes(stream: BinaryIO, size: int, count: int, what: str = "points") -> bytes:
    """The next `count` items of `size` bytes."""
    start = stream.tell()
    check_whole(count, (stream.seek(0, 2) - start) // size, what)
    stream.seek(start)
    return stream.read(size * count)


def check_exact(claimed: int, held: int, what: str = "points") -> None:
    check_whole(claimed, held, what)
    if held > claimed:
        raise undercounted(claimed, what)


def check_end(stream: BinaryIO, count: int, row_size: int | None) -> None:
    """Refuse a further row after the last: a line of numbers, or `row_size` bytes that are not padding."""
    rest = stream.read(max(4096, row_size or 0))
    if (
        re.match(rb"\s*[-+.\d]+[ \t]", rest)
        if row_size is None
        else len(rest) >= row_size and rest.strip(b"\0\r\n ")
    ):
        raise undercounted(count)


def text_lines(stream: BinaryIO, count: int) -> Iterator[str]:
    """The next `count` lines that are not blank, or as many as there are."""
    return islice(filter(str.strip, (line.decode("latin-1") for line in stream)), count)


def text_rows(
    stream: BinaryIO,
    count: int,
    width: int,
    needed: Collection[int],
    what: str = "points",
    last: bool = False,
) -> np.ndarray:
    """The next `count` lines as (count, width) float64. Outside the `needed` columns, a word is NaN.

    If they are the `last` thing in the file, numpy opens it for itself, which takes 40% less time.
    """
    start = stream.tell()

    def load(converters: dict | None) -> np.ndarray:
        stream.seek(0)
        skipped = len(stream.read(start).splitlines())
        lines = text_lines(stream, count)
        if (first := next(lines, None)) is None:
            return np.empty((0, width))
        if len(first.split()) != width:
            raise ValueError(f"the header gives {width} values a row, but its first has {len(first.split())}")
        if last and converters is None:
            rows = np.loadtxt(stream.name, skiprows=skipped, ndmin=2, comments=None, encoding="latin-1")
            stream.seek(0, 2)
            return rows
        return np.loadtxt(chain([first], lines), ndmin=2, comments=None, converters=converters, encoding=None)

    try:
        try:
            rows = load(None)
        except ValueError:
            spare = (i for i in range(min(width, _LONGEST_HEADER)) if i not in needed)
            rows = load(dict.fromkeys(spare, number_or_nan))
    except ValueError as error:
        raise damaged(str(error).split(";")[0]) from error
    check_exact(count, len(rows), what)
    return rows


def write_records(stream: BinaryIO, columns: Iterable[np.ndarray]) -> None:
    """Write (N,) and (N, K) columns interleaved and little-endian."""
    columns = list(columns)
    layout = [(f"f{i}", values.dtype.newbyteorder("<"), values.shape[1:]) for i, values in enumerate(columns)]
    for start in range(0, len(columns[0]), _ROWS_A_WRITE):
        block = [values[start : start + _ROWS_A_WRITE] for values in columns]
        stream.write(np.rec.fromarrays(block, dtype=layout, shape=len(block[0])).data)


def write_text_rows(stream: TextIO, columns: Sequence[np.ndarray], delimiter: str) -> None:
    """Write (N,) columns as lines, each number with the fewest digits that read back as the same float64."""
    row_format = delimiter.join(["%s"] * len(columns)) + "\n"
    for start in range(0, len(columns[0]), _ROWS_A_WRITE):
        rows = zip(*(column[start : start + _ROWS_A_WRITE].tolist() for column in columns), strict=True)
        stream.writelines(map(row_format.__mod__, rows))
