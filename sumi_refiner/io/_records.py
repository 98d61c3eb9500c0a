"""The header lines and fixed-size rows that PLY and PCD files are both made of."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from sumi_refiner.io.cloud import check_whole, damaged, excerpt

_LONGEST_HEADER = 2**20


def header_lines(stream: BinaryIO) -> Iterator[list[str]]:
    """Yield the lower-case words of each line that has any, until the caller has seen the header's end."""
    while stream.tell() < _LONGEST_HEADER and (line := stream.readline(_LONGEST_HEADER)):
        if words := line.decode("utf-8-sig", errors="replace").lower().split():
            yield words
    raise damaged("its header has no end")


def whole_number(word: str) -> int:
    if not (word.isascii() and word.isdigit() and len(word) < 19):
        raise damaged(f"{excerpt(word)} stands where a count should")
    return int(word)


def take_bytes(stream: BinaryIO, size: int, count: int, what: str = "points") -> bytes:
    """The next `count` items of `size` bytes."""
    start = stream.tell()
    check_whole(count, (stream.seek(0, 2) - start) // size, what)
    stream.seek(start)
    return stream.read(size * count)


def text_lines(stream: BinaryIO, count: int) -> Iterator[str]:
    """The next `count` lines that are not blank, or as many as there are."""
    return islice(filter(str.strip, (line.decode("latin-1") for line in stream)), count)


def text_rows(
    stream: BinaryIO, count: int, width: int, what: str = "points", last: bool = False
) -> np.ndarray:
    """The next `count` lines of `width` numbers, as float64 whatever type the header gives them.

    If they are the `last` thing in the file, numpy opens it for itself, which takes 40% less time.
    """
    start = stream.tell()
    stream.seek(0)
    skipped = len(stream.read(start).splitlines()) if last else 0
    stream.seek(start)
    lines = text_lines(stream, count)
    if (first := next(lines, None)) is None:
        rows = np.empty((0, width))
    else:
        try:
            source = stream.name if last else chain([first], lines)
            rows = np.loadtxt(source, skiprows=skipped, ndmin=2, comments=None, encoding="latin-1")[:count]
        except ValueError as error:
            raise damaged(str(error).split(";")[0]) from error
    check_whole(count, len(rows), what)
    if rows.shape[1] != width:
        raise damaged(f"the header gives {width} values a row, but the rows have {rows.shape[1]}")
    return rows


def write_records(path: Path, header: list[str], columns: Mapping[str, np.ndarray]) -> None:
    """Write the header's lines, then the (N,) columns interleaved and little-endian."""
    layout = [(name, column.dtype.newbyteorder("<")) for name, column in columns.items()]
    with path.open("wb") as stream:
        stream.write("\n".join([*header, ""]).encode())
        stream.write(np.rec.fromarrays(list(columns.values()), dtype=layout).data)
