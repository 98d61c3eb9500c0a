"""The Point Cloud Library's PCD files. pypcd4 refuses old headers and takes long to import."""

import struct
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, NamedTuple

import lzf
import numpy as np

from sumi_refiner.io._records import header_lines, take_bytes, text_rows, whole_number, write_records
from sumi_refiner.io.cloud import Cloud, check_limit, check_whole, damaged, excerpt, from_columns

_TYPES = {"f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"}
_KEYWORDS = {
    "version",
    "fields",
    "columns",
    "size",
    "type",
    "count",
    "width",
    "height",
    "viewpoint",
    "points",
}
_LZF_BEST_RATIO = 88  # three bytes stand for at most 264


class _Field(NamedTuple):
    name: str
    dtype: np.dtype
    width: int


def read(path: Path) -> Cloud:
    with path.open("rb") as stream:
        fields, count, encoding = _read_header(stream)
        if count == 0:
            return Cloud(np.empty((0, 3)))
        check_whole(count, path.stat().st_size * _LZF_BEST_RATIO)
        check_limit(count)
        values = _BODY_READERS[encoding](stream, fields, count)
    columns = {field.name: column for field, column in zip(fields, values, strict=True) if field.width == 1}
    cloud = from_columns(columns)
    for field in fields:
        if field.name in ("rgb", "rgba") and field.width == 1 and field.dtype.itemsize == 4:
            # Blue, green, red and alpha are the bytes of one number, even when its type is a float.
            packed = columns[field.name].astype(field.dtype).view(np.uint8).reshape(-1, 4)
            return replace(cloud, colours=packed[:, 2::-1])
    return cloud


def write(path: Path, cloud: Cloud) -> None:
    columns = cloud.columns()
    if _fits_float32(cloud):
        columns.update({axis: columns[axis].astype(np.float32) for axis in "xyz"})
    if cloud.colours is not None:
        red, green, blue = (columns.pop(name).astype(np.uint32) for name in ("red", "green", "blue"))
        columns["rgb"] = (red << 16 | green << 8 | blue).view(np.float32)
    header = [
        "# .PCD v0.7 - Point Cloud Data file format",
        "VERSION 0.7",
        "FIELDS " + " ".join(columns),
        "SIZE " + " ".join(str(column.itemsize) for column in columns.values()),
        "TYPE " + " ".join(column.dtype.kind.upper() for column in columns.values()),
        "COUNT" + " 1" * len(columns),
        f"WIDTH {len(cloud.points)}",
        "HEIGHT 1",
        "VIEWPOINT 0 0 0 1 0 0 0",
        f"POINTS {len(cloud.points)}",
        "DATA binary",
    ]
    write_records(path, header, columns)


def _fits_float32(cloud: Cloud) -> bool:
    """PCL's point types load float32 alone, so use it if no measured point moves and the rest barely do."""
    error = np.abs(cloud.points.astype(np.float32) - cloud.points)
    if cloud.generated is None:
        return not error.any()
    return not error[~cloud.generated].any() and error.max() <= 1e-5 * np.ptp(cloud.points, axis=0).max()


def _read_header(stream: BinaryIO) -> tuple[list[_Field], int, str]:
    """The fields, the number of points and the body's encoding."""
    header: dict[str, list[str]] = {}
    lines = header_lines(stream)
    while (words := next(lines))[0] != "data":
        if words[0] in _KEYWORDS:
            header[words[0]] = words[1:]
        elif not header and not words[0].startswith("#"):
            raise ValueError(
                f"it is not a PCD file: it starts with {excerpt(' '.join(words))}; check its extension"
            )
    encoding = " ".join(words[1:])
    if encoding not in _BODY_READERS:
        raise damaged(f"its DATA line names the unknown encoding {excerpt(encoding)}")

    names = header.get("fields", header.get("columns", []))
    sizes = header.get("size", ["4"] * len(names))
    kinds = header.get("type", ["f"] * len(names))
    counts = [whole_number(word) for word in header.get("count", ["1"] * len(names))]
    if not 0 < len(names) == len(sizes) == len(kinds) == len(counts) or 0 in counts:
        raise damaged("its FIELDS, SIZE, TYPE and COUNT lines do not agree")
    codes = [kind + size for kind, size in zip(kinds, sizes, strict=True)]
    if unknown := set(codes) - _TYPES:
        raise damaged(f"it has a field of the unknown type {excerpt(min(unknown))}")
    fields = [
        _Field(name, np.dtype("<" + code), n) for name, code, n in zip(names, codes, counts, strict=True)
    ]

    if "points" in header:
        return fields, whole_number(" ".join(header["points"])), encoding
    width, height = " ".join(header.get("width", [])), " ".join(header.get("height", ["1"]))
    return fields, whole_number(width) * whole_number(height), encoding


def _starts(sizes: list[int]) -> list[int]:
    """Where each field starts, followed by where the last one ends."""
    return list(accumulate(sizes, initial=0))


def _read_ascii(stream: BinaryIO, fields: list[_Field], count: int) -> list[np.ndarray]:
    *starts, width = _starts([field.width for field in fields])
    rows = text_rows(stream, count, width, last=True)
    return [rows[:, start] for start in starts]


def _read_binary(stream: BinaryIO, fields: list[_Field], count: int) -> list[np.ndarray]:
    *starts, row_size = _starts([field.dtype.itemsize * field.width for field in fields])
    body = take_bytes(stream, row_size, count)
    return [
        np.ndarray(count, field.dtype, body, at, (row_size,))
        for field, at in zip(fields, starts, strict=True)
    ]


def _read_compressed(stream: BinaryIO, fields: list[_Field], count: int) -> list[np.ndarray]:
    """The body is LZF, and holds one field after another rather than one point after another."""
    *starts, size = _starts([field.dtype.itemsize * field.width * count for field in fields])
    packed_size, stated_size = struct.unpack("<II", take_bytes(stream, 1, 8, "bytes"))
    packed = take_bytes(stream, 1, packed_size, "bytes")
    check_whole(count, min(stated_size, packed_size * _LZF_BEST_RATIO) // (size // count))
    try:
        body = lzf.decompress(packed, size)
    except ValueError:
        body = None
    if body is None or len(body) != size:
        raise damaged("its points do not decompress")
    return [np.frombuffer(body, field.dtype, count, at) for field, at in zip(fields, starts, strict=True)]


_BODY_READERS = {"ascii": _read_ascii, "binary": _read_binary, "binary_compressed": _read_compressed}
