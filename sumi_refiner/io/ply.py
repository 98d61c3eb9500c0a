"""PLY files. trimesh refuses binary files whose faces differ in size, and plyfile is under the GPL."""

import struct
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from sumi_refiner.io._records import (
    header_lines,
    take_bytes,
    text_lines,
    text_rows,
    whole_number,
    write_records,
)
from sumi_refiner.io.cloud import (
    Cloud,
    check_limit,
    check_whole,
    damaged,
    excerpt,
    fan_triangles,
    from_columns,
)

_BYTE_ORDERS = {"ascii": None, "binary_little_endian": "<", "binary_big_endian": ">"}
# Codes that struct and numpy both understand.
_TYPES = {
    "char": "b", "int8": "b", "uchar": "B", "uint8": "B",
    "short": "h", "int16": "h", "ushort": "H", "uint16": "H",
    "int": "i", "int32": "i", "uint": "I", "uint32": "I", "int64": "q", "uint64": "Q",
    "float": "f", "float32": "f", "double": "d", "float64": "d",
}  # fmt: skip


class _Property(NamedTuple):
    name: str
    code: str
    size_code: str | None = None  # set for a list


@dataclass
class _Element:
    name: str
    count: int
    properties: list[_Property] = field(default_factory=list)


class _Values(NamedTuple):
    """An element's data: a (count,) column for each scalar, (sizes, joined items) for each list."""

    scalars: dict[str, np.ndarray]
    lists: dict[str, tuple[np.ndarray, np.ndarray]]


def read(path: Path) -> Cloud:
    with path.open("rb") as stream:
        order, elements = _read_header(stream)
        wanted = {element.name for element in elements if element.count} & {"vertex", "face"}
        if "vertex" not in wanted:
            return Cloud(np.empty((0, 3)))
        found: dict[str, _Values] = {}
        for element in elements:
            if element.count and element.properties and not wanted <= found.keys():
                check_whole(element.count, path.stat().st_size, f"{element.name} rows")
                if element.name == "vertex":
                    check_limit(element.count)
                found[element.name] = (
                    _read_binary(stream, element, order) if order else _read_text(stream, element)
                )
    cloud = from_columns(found["vertex"].scalars if "vertex" in found else {})
    lists = found["face"].lists if "face" in found else {}
    faces = lists.get("vertex_indices", lists.get("vertex_index"))
    return replace(cloud, triangles=fan_triangles(*faces)) if faces else cloud


def write(path: Path, cloud: Cloud) -> None:
    columns = cloud.columns()
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(cloud.points)}"]
    header += [f"property {'double' if name in ('x', 'y', 'z') else 'uchar'} {name}" for name in columns]
    write_records(path, [*header, "end_header"], columns)


def _read_header(stream: BinaryIO) -> tuple[str | None, list[_Element]]:
    """The byte order, None for text, and the elements in the order of their data."""
    lines = header_lines(stream)
    if next(lines) != ["ply"]:
        raise ValueError("it is not a PLY file, which starts with the line 'ply'; check its extension")
    encoding = ""
    elements: list[_Element] = []
    while (words := next(lines)) != ["end_header"]:
        match words:
            case ["format", name, *_] if name in _BYTE_ORDERS:
                encoding = name
            case ["element", name, count]:
                elements.append(_Element(name, whole_number(count)))
            case ["property", "list", size, kind, name] if elements and {size, kind} <= _TYPES.keys():
                elements[-1].properties.append(_Property(name, _TYPES[kind], _TYPES[size]))
            case ["property", kind, *name_words] if elements and kind in _TYPES:
                elements[-1].properties.append(_Property(" ".join(name_words), _TYPES[kind]))
            case ["format" | "element" | "property", *_]:
                raise damaged(f"its header has the line {excerpt(' '.join(words))}")
    if not encoding:
        raise damaged("its header has no format line")
    return _BYTE_ORDERS[encoding], elements


def _read_text(stream: BinaryIO, element: _Element) -> _Values:
    properties, what = element.properties, f"{element.name} rows"
    if not any(item.size_code for item in properties):
        rows = text_rows(stream, element.count, len(properties), what)
        return _Values({item.name: _as_declared(rows[:, i], item) for i, item in enumerate(properties)}, {})
    sizes: list[list[int]] = [[] for _ in properties]
    values: list[list[float]] = [[] for _ in properties]
    for line in text_lines(stream, element.count):
        try:
            numbers, at = list(map(float, line.split())), 0
            for i, item in enumerate(properties):
                size, at = (int(numbers[at]), at + 1) if item.size_code else (1, at)
                if not 0 <= size <= len(numbers) - at:
                    raise IndexError
                sizes[i].append(size)
                values[i] += numbers[at : at + size]
                at += size
        except (ValueError, IndexError, OverflowError) as error:
            raise damaged(f"one of its {what} is {excerpt(line)}") from error
    check_whole(element.count, len(sizes[0]), what)
    return _gather(properties, sizes, values)


def _as_declared(column: np.ndarray, item: _Property) -> np.ndarray:
    """Keep bytes as bytes, so that a very dark colour is not taken for a fraction."""
    return column.astype(np.uint8) if item.code == "B" else column


def _read_binary(stream: BinaryIO, element: _Element, order: str) -> _Values:
    """Read all rows at once if each list is as long in every row as in the first, else row by row."""
    properties, what, start = element.properties, f"{element.name} rows", stream.tell()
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

    if any(item.size_code in ("f", "d") for item in element.properties):
        raise damaged("the size of a list is not a whole number")
    for _ in range(element.count):
        for i, item in enumerate(element.properties):
            size = unpack(item.size_code, 1)[0] if item.size_code else 1
            sizes[i].append(size)
            values[i] += unpack(item.code, size)
    return sizes, values


def _gather(properties: list[_Property], sizes: list, values: list) -> _Values:
    gathered = _Values({}, {})
    for item, size, value in zip(properties, sizes, values, strict=True):
        if item.size_code:
            gathered.lists[item.name] = (np.asarray(size), np.asarray(value))
        else:
            gathered.scalars[item.name] = np.asarray(value)
    return gathered
