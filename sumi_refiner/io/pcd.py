"""The Point Cloud Library's PCD files. pypcd4 refuses old headers and takes long to import."""

import struct
from contextlib import suppress
from dataclasses import replace
from io import TextIOWrapper
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, NamedTuple

import lzf
import numpy as np

from sumi_refiner.io._fields import MARK, Column, distinct, from_columns, not_kept, numeric_columns
from sumi_refiner.io._records import (
    check_end,
    header_lines,
    number_or_nan,
    take_bytes,
    text_lines,
    text_rows,
    whole_number,
    write_records,
    write_text_rows,
)
from sumi_refiner.io.cloud import AXES, CHANNELS, NORMALS, Cloud, check_limit, check_whole, damaged, excerpt
from sumi_refiner.io.precision import FLOAT64_NOTE, coordinate_type, holds, narrowed

_TYPES = {"f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"}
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
_ORIGIN = (0, 0, 0, 1, 0, 0, 0)
_NORMALS = dict(zip(NORMALS, ("normal_x", "normal_y", "normal_z"), strict=True))


class _Field(NamedTuple):
    name: str
    dtype: np.dtype
    width: int


def read(path: Path) -> Cloud:
    with path.open("rb") as stream:
        header, encoding = _read_header(stream)
        fields, count = _fields(header), _count(header)
        if count == 0:
            return Cloud(np.empty((0, 3)))
        check_whole(count, path.stat().st_size * _LZF_BEST_RATIO)
        check_limit(count)
        values = _BODY_READERS[encoding](stream, fields, count)
    colours: list[Column] = []
    columns: list[Column] = []
    for field, block in zip(fields, values, strict=True):
        if field.name == "_" or field.dtype.kind == "V":  # padding, or of an unknown type
            continue
        if field.name.lower() in ("rgb", "rgba") and field.width == 1 and field.dtype.itemsize == 4:
            colours = _unpacked(field, block[:, 0], text=encoding == "ascii")
        else:
            columns.append((field.name, block[:, 0] if field.width == 1 else block))
    viewpoint = tuple(map(number_or_nan, header.get("viewpoint", [])))
    return replace(
        from_columns(colours + columns),
        viewpoint=viewpoint if len(viewpoint) == len(_ORIGIN) and viewpoint != _ORIGIN else None,
        decimal=encoding == "ascii",
        unread=tuple(field.name for field in fields if field.dtype.kind == "V" and field.name != "_"),
    )


def write(path: Path, cloud: Cloud) -> list[str]:
    columns, lost = numeric_columns(cloud, flat=False)
    dtype = coordinate_type(cloud)
    binary = dtype is np.float32  # Open3D reads float64 from text, but as zeros from a binary file
    for name, values in columns.items():
        if name in AXES:
            columns[name] = values.astype(dtype)
        elif name in NORMALS or values.dtype == np.float16:
            columns[name] = values.astype(np.float32)
            if not holds(np.float32, values, decimal=cloud.decimal):
                lost.append("the last digits of normals")
        elif cloud.decimal and values.dtype == np.float64:
            columns[name] = narrowed(values, (np.float32,), decimal=True)
    if cloud.colours is not None:
        columns = dict(zip(distinct(columns, taken=("rgb", "rgba")), columns.values(), strict=True))
        red, green, blue = (columns.pop(name).astype(np.uint32) for name in CHANNELS)
        packed = red << 16 | green << 8 | blue
        if "alpha" in columns and columns["alpha"].dtype == np.uint8:
            columns["rgba"] = packed | columns.pop("alpha").astype(np.uint32) << 24
        else:
            columns["rgb"] = packed.view(np.float32) if binary else packed  # as PCL writes each
    blocks = [values.reshape(len(values), -1) for values in columns.values()]
    header = [
        "# .PCD v0.7 - Point Cloud Data file format",
        "VERSION 0.7",
        "FIELDS " + " ".join(_NORMALS.get(name, name) for name in columns),
        "SIZE " + " ".join(str(block.itemsize) for block in blocks),
        "TYPE " + " ".join(block.dtype.kind.upper() for block in blocks),
        "COUNT " + " ".join(str(block.shape[1]) for block in blocks),
        f"WIDTH {len(cloud.points)}",
        "HEIGHT 1",
        "VIEWPOINT " + " ".join(str(value).removesuffix(".0") for value in cloud.viewpoint or _ORIGIN),
        f"POINTS {len(cloud.points)}",
        f"DATA {'binary' if binary else 'ascii'}\n",
    ]
    with path.open("wb") as stream:
        stream.write("\n".join(header).encode())
        if binary:
            write_records(stream, columns.values())
        else:
            with TextIOWrapper(stream, "ascii", newline="\n") as text:
                write_text_rows(text, [column for block in blocks for column in block.T], " ")
    notes = not_kept(cloud, ["colours", MARK, "the viewpoint"], lost)
    return notes if binary else [*notes, FLOAT64_NOTE]


def _unpacked(field: _Field, values: np.ndarray, *, text: bool) -> list[Column]:
    """Blue, green, red and alpha are the bytes of one number, even when its type is a float."""
    if text and ((values == np.rint(values)) & (values >= 0) & (values < 2**32)).all():
        values = values.astype("<u4")  # text may give that number itself
    packed = values.astype(field.dtype if values.dtype.kind == "f" else "<u4").view(np.uint8).reshape(-1, 4)
    alpha = [("alpha", packed[:, 3])] if field.name.lower() == "rgba" else []
    return [*zip(CHANNELS, packed.T[2::-1], strict=True), *alpha]


def _read_header(stream: BinaryIO) -> tuple[dict[str, list[str]], str]:
    """The words after each keyword, and the body's encoding."""
    header: dict[str, list[str]] = {}
    lines = header_lines(stream)
    while (words := next(lines))[0] != "data":
        if words[0] in _KEYWORDS:
            header[words[0]] = words[1:]
        elif not header and not words[0].startswith("#"):
            raise ValueError(
                f"it is not a PCD file: it starts with {excerpt(' '.join(words))}; check its extension"
            )
    encoding = " ".join(words[1:]).lower()
    if encoding not in _BODY_READERS:
        raise damaged(f"its DATA line names the unknown encoding {excerpt(encoding)}")
    return header, encoding


def _fields(header: dict[str, list[str]]) -> list[_Field]:
    """The fields that take up room. One of an unknown type is so many bytes, to be stepped over."""
    names = header.get("fields", header.get("columns", []))
    sizes = [whole_number(word) for word in header.get("size", ["4"] * len(names))]
    kinds = [word.lower() for word in header.get("type", ["f"] * len(names))]
    counts = [whole_number(word) for word in header.get("count", ["1"] * len(names))]
    if not len(names) == len(sizes) == len(kinds) == len(counts) or not any(counts):
        raise damaged("its FIELDS, SIZE, TYPE and COUNT lines do not agree")
    if not all(0 < size <= 256 for size in sizes):
        raise damaged("its SIZE line is not one of sizes in bytes")
    return [
        _Field(name, np.dtype(f"<{kind}{size}" if f"{kind}{size}" in _TYPES else f"V{size}"), count)
        for name, size, kind, count in zip(names, sizes, kinds, counts, strict=True)
        if count
    ]


def _count(header: dict[str, list[str]]) -> int:
    if "points" in header:
        return whole_number(" ".join(header["points"]))
    width, height = " ".join(header.get("width", [])), " ".join(header.get("height", ["1"]))
    return whole_number(width) * whole_number(height)


def _starts(sizes: list[int]) -> list[int]:
    """Where each field starts, followed by where the last one ends."""
    return list(accumulate(sizes, initial=0))


def _read_ascii(stream: BinaryIO, fields: list[_Field], count: int) -> list[np.ndarray]:
    """Each field as (count, width), like the other readers. Coordinates keep digits past their type."""
    *starts, width = _starts([field.width for field in fields])
    body, axes = (
        stream.tell(),
        [at for field, at in zip(fields, starts, strict=True) if field.name.lower() in AXES],
    )
    rows = text_rows(stream, count, width, axes, last=True)
    check_end(stream, count, None)
    blocks = []
    for field, at in zip(fields, starts, strict=True):
        block = rows[:, at : at + field.width]
        if field.dtype.kind in "iu" and np.isfinite(block).all() and np.abs(block).max() > 2**53:
            stream.seek(body)  # times in nanoseconds, which float64 has rounded
            with suppress(ValueError):
                columns = range(at, at + field.width)
                block = np.loadtxt(text_lines(stream, count), field.dtype, usecols=columns, ndmin=2)
        keep = field.name.lower() in (*AXES, "rgb", "rgba") or field.dtype.kind == "V"
        blocks.append(block if keep else narrowed(block, (field.dtype,), decimal=True))
    return blocks


def _read_binary(stream: BinaryIO, fields: list[_Field], count: int) -> list[np.ndarray]:
    *starts, row_size = _starts([field.dtype.itemsize * field.width for field in fields])
    body = take_bytes(stream, row_size, count)
    check_end(stream, count, row_size)
    return [
        np.ndarray((count, field.width), field.dtype, body, at, (row_size, field.dtype.itemsize))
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
    return [
        np.frombuffer(body, field.dtype, count * field.width, at).reshape(count, -1)
        for field, at in zip(fields, starts, strict=True)
    ]


_BODY_READERS = {"ascii": _read_ascii, "binary": _read_binary, "binary_compressed": _read_compressed}
