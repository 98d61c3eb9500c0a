"""PLY files. trimesh refuses binary files whose faces differ in size, and plyfile is under the GPL."""

import struct
from collections import deque
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from sumi_refiner.io._fields import MARK, Column, from_columns, not_kept, numeric_columns
from sumi_refiner.io._records import (
    check_end,
    header_lines,
    number_or_nan,
    take_bytes,
    text_lines,
    text_rows,
    whole_number,
    write_records,
)
from sumi_refiner.io.cloud import AXES, Cloud, check_limit, check_whole, damaged, excerpt, fan_triangles
from sumi_refiner.io.precision import FLOAT64_NOTE, coordinate_type, narrowed

_BYTE_ORDERS = {"ascii": None, "binary_little_endian": "<", "binary_big_endian": ">"}
# Codes that struct and numpy both understand.
_TYPES = {
    "char": "b", "int8": "b", "uchar": "B", "uint8": "B",
    "short": "h", "int16": "h", "ushort": "H", "uint16": "H",
    "int": "i", "int32": "i", "uint": "I", "uint32": "I", "int64": "q", "uint64": "Q",
    "float": "f", "float32": "f", "double": "d", "float64": "d", "half": "e", "float16": "e", "bool": "B",
}  # fmt: skip
# The types of the specification, by numpy's kind and size.
_WRITTEN = {
    "i1": "char", "u1": "uchar", "i2": "short", "u2": "ushort",
    "i4": "int", "u4": "uint", "f4": "float", "f8": "double",
}  # fmt: skip
_CORNER_NAMES = ("vertex_indices", "vertex_index")


class _Layout(NamedTuple):
    comments: list[str]
    double: bool


class _Property(NamedTuple):
    name: str
    code: str  # empty for an unknown type, which matters only where it must be stepped over in binary
    size_code: str | None = None  # set for a list


@dataclass
class _Element:
    name: str
    count: int
    properties: list[_Property] = field(default_factory=list)


class _Values(NamedTuple):
    """An element's data: a (count,) column for each scalar, (sizes, joined items) for each list."""

    scalars: list[Column]
    lists: dict[str, tuple[np.ndarray, np.ndarray]]


def read(path: Path) -> Cloud:
    with path.open("rb") as stream:
        order, elements, comments = _read_header(stream)
        elements = [element for element in elements if element.count and element.properties]
        wanted = {element.name for element in elements} & {"vertex", "face"}
        if "vertex" not in wanted:
            return Cloud(np.empty((0, 3)))
        vertex = next(element for element in elements if element.name == "vertex")
        found: dict[str, _Values] = {}
        for element in elements:
            if wanted <= found.keys():
                break
            check_whole(element.count, path.stat().st_size, f"{element.name} rows")
            if element is vertex:
                check_limit(element.count)
            last = element is elements[-1]
            found[element.name] = (
                _read_binary(stream, element, order) if order else _read_text(stream, element, last)
            )
        unvisited = sum(element.count for element in elements if element.name not in found)
        if order is None:
            deque(text_lines(stream, min(unvisited, path.stat().st_size)), maxlen=0)
            check_end(stream, vertex.count, None)
        elif not unvisited:
            check_end(
                stream,
                vertex.count,
                struct.calcsize(order + "".join(item.code for item in vertex.properties)),
            )

    lists = found["face"].lists if "face" in found else {}
    corners = next((name for name in lists if name.lower() in _CORNER_NAMES), None)
    unread = [f"the {element.name} element" for element in elements if element.name not in wanted]
    unread += found["vertex"].lists
    for face in (element for element in elements if element.name == "face"):
        unread += [f"the faces' {item.name}" for item in face.properties if item.name != corners]
    return replace(
        from_columns(found["vertex"].scalars),
        triangles=None if corners is None else fan_triangles(*lists[corners]),
        decimal=order is None,
        layout=_Layout(
            comments, any(item.name.lower() == "x" and item.code == "d" for item in vertex.properties)
        ),
        unread=tuple(unread),
    )


def write(path: Path, cloud: Cloud) -> list[str]:
    layout = cloud.layout if isinstance(cloud.layout, _Layout) else _Layout([], double=False)
    columns, lost = numeric_columns(cloud)
    dtype = coordinate_type(cloud)
    header = [
        "ply",
        "format binary_little_endian 1.0",
        *layout.comments,
        f"element vertex {len(cloud.points)}",
    ]
    stored = []
    for name, values in columns.items():
        if name in AXES:
            values = values.astype(dtype, copy=False)
        elif values.dtype.str[1:] not in _WRITTEN:
            values = narrowed(
                values, (np.float32,) if values.dtype.kind == "f" else (np.int32, np.uint32, np.float64)
            )
        elif cloud.decimal and values.dtype == np.float64:
            values = narrowed(values, (np.float32,), decimal=True)
        if values.dtype.str[1:] not in _WRITTEN:
            values = values.astype(np.float64)
            lost.append(f"the last digits of {name}")
        header.append(f"property {_WRITTEN[values.dtype.str[1:]]} {name}")
        stored.append(values)
    if cloud.triangles is not None:
        header += [f"element face {len(cloud.triangles)}", "property list uchar int vertex_indices"]
    with path.open("wb") as stream:
        stream.write("\n".join([*header, "end_header\n"]).encode("ascii", "backslashreplace"))
        write_records(stream, stored)
        if cloud.triangles is not None:
            write_records(
                stream, [np.full(len(cloud.triangles), 3, np.uint8), cloud.triangles.astype(np.int32)]
            )
    notes = not_kept(cloud, ["colours", "faces", MARK], lost)
    # Whoever brought a PLY of doubles has a program that reads one.
    return notes if dtype is np.float32 or layout.double else [*notes, FLOAT64_NOTE]


def _read_header(stream: BinaryIO) -> tuple[str | None, list[_Element], list[str]]:
    """The byte order, None for text; the elements in the order of their data; and the comment lines."""
    lines = header_lines(stream)
    if next(lines) != ["ply"]:
        raise ValueError("it is not a PLY file, which starts with the line 'ply'; check its extension")
    encoding, comments = "", []
    elements: list[_Element] = []
    while (words := next(lines)) != ["end_header"]:
        match [word.lower() for word in words]:
            case ["format", name, *_] if name in _BYTE_ORDERS:
                encoding = name
            case ["element", name, count]:
                elements.append(_Element(name, whole_number(count)))
            case ["property", "list", size, kind, _, *_] if elements and size in _TYPES:
                elements[-1].properties.append(
                    _Property(" ".join(words[4:]), _TYPES.get(kind, ""), _TYPES[size])
                )
            case ["property", kind, *_] if elements and kind != "list":
                elements[-1].properties.append(_Property(" ".join(words[2:]), _TYPES.get(kind, "")))
            case ["format" | "element" | "property", *_]:
                raise damaged(f"its header has the line {excerpt(' '.join(words))}")
            case ["comment", first, *_] if first != "texturefile":  # no result has texture coordinates
                comments.append(" ".join(words))
    if not encoding:
        raise damaged("its header has no format line")
    return _BYTE_ORDERS[encoding], elements, comments


def _read_text(stream: BinaryIO, element: _Element, last: bool) -> _Values:
    properties, what = element.properties, f"{element.name} rows"
    needed = [i for i, item in enumerate(properties) if item.name.lower() in (*AXES, *_CORNER_NAMES)]
    if not any(item.size_code for item in properties):
        rows = text_rows(stream, element.count, len(properties), needed, what, last)
        return _Values([(item.name, _as_declared(rows[:, i], item)) for i, item in enumerate(properties)], {})
    parsers = [float if i in needed else number_or_nan for i in range(len(properties))]
    sizes: list[list[int]] = [[] for _ in properties]
    values: list[list[float]] = [[] for _ in properties]
    for line in text_lines(stream, element.count):
        try:
            words, at = line.split(), 0
            for i, item in enumerate(properties):
                size, at = (int(float(words[at])), at + 1) if item.size_code else (1, at)
                if not 0 <= size <= len(words) - at:
                    raise IndexError
                sizes[i].append(size)
                values[i] += map(parsers[i], words[at : at + size])
                at += size
        except (ValueError, IndexError, OverflowError) as error:
            raise damaged(f"one of its {what} is {excerpt(line)}") from error
    check_whole(element.count, len(sizes[0]), what)
    return _gather(properties, sizes, values)


def _as_declared(column: np.ndarray, item: _Property) -> np.ndarray:
    """In the header's type, where that holds the values. Coordinates keep digits past it."""
    return (
        column if item.name.lower() in AXES or not item.code else narrowed(column, (item.code,), decimal=True)
    )


def _read_binary(stream: BinaryIO, element: _Element, order: str) -> _Values:
    """Read all rows at once if each list is as long in every row as in the first, else row by row."""
    properties, what, start = element.properties, f"{element.name} rows", stream.tell()
    if unknown := next((item for item in properties if not item.code), None):
        raise damaged(f"its property {excerpt(unknown.name)} has an unknown type")
    first_sizes = [sizes[0] for sizes in _walk_binary(stream, replace(element, count=1), order)[0]]
    layout: list[tuple] = []
    for i, (item, size) in enumerate(zip(properties, first_sizes, strict=True)):
        if item.size_code:
            layout.append((f"size{i}", order + item.size_code))
        layout.append((f"value{i}", order + item.code, (size,)))
    dtype = np.dtype(layout)
    has_lists = len(layout) > len(properties)
    fits = element.count * dtype.itemsize <= stream.seek(0, 2) - start
    stream.seek(start)
    if fits or not has_lists:
        rows = np.frombuffer(take_bytes(stream, dtype.itemsize, element.count, what), dtype)
        sizes = [rows[f"size{i}"] if item.size_code else [1] for i, item in enumerate(properties)]
        if all(np.all(np.equal(size, first)) for size, first in zip(sizes, first_sizes, strict=True)):
            return _gather(properties, sizes, [rows[f"value{i}"].reshape(-1) for i in range(len(properties))])
        stream.seek(start)
    return _gather(properties, *_walk_binary(stream, element, order))


def _walk_binary(
    stream: BinaryIO, element: _Element, order: str
) -> tuple[list[list[int]], list[list[float]]]:
    """The sizes and the joined values of each property, read one row at a time."""
    sizes: list[list[int]] = [[] for _ in element.properties]
    values: list[list[float]] = [[] for _ in element.properties]
    start = stream.tell()
    left = stream.seek(0, 2) - start
    stream.seek(start)

    def unpack(code: str, count: int) -> tuple:
        nonlocal left
        length = count * struct.calcsize(order + code)
        if not 0 <= length <= left:
            raise ValueError(
                f"it is truncated: it ends inside its {element.name} rows; copy or export it again"
            )
        left -= length
        return struct.unpack(f"{order}{count}{code}", stream.read(length))

    if any(item.size_code in ("e", "f", "d") for item in element.properties):
        raise damaged("the size of a list is not a whole number")
    for _ in range(element.count):
        for i, item in enumerate(element.properties):
            size = unpack(item.size_code, 1)[0] if item.size_code else 1
            sizes[i].append(size)
            values[i] += unpack(item.code, size)
    return sizes, values


def _gather(properties: list[_Property], sizes: list, values: list) -> _Values:
    gathered = _Values([], {})
    for item, size, value in zip(properties, sizes, values, strict=True):
        if item.size_code:
            gathered.lists[item.name] = (np.asarray(size), np.asarray(value))
        else:
            column = value if isinstance(value, np.ndarray) else _as_declared(np.array(value), item)
            gathered.scalars.append((item.name, column))
    return gathered
