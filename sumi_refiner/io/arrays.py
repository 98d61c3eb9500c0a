"""NPY and NPZ files."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from sumi_refiner.io._fields import (
    DEEP_COLOURS,
    MARK,
    Column,
    conventional_names,
    distinct,
    from_columns,
    is_numeric,
    not_kept,
    to_columns,
    unnamed,
    with_attributes,
)
from sumi_refiner.io.cloud import (
    AXES,
    CHANNELS,
    MAX_BYTES,
    NORMALS,
    Cloud,
    check_limit,
    check_whole,
    damaged,
    excerpt,
)
from sumi_refiner.io.objects import WIDEST_ROW

_POINT_KEYS = ("points", "xyz", "pts", "vertices", "coords", "pos")
_TRIPLES = {"colours": CHANNELS, "colors": CHANNELS, "rgb": CHANNELS, "normals": NORMALS}
_FACE_KEYS = ("triangles", "faces")


class _Layout(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    keys: Mapping[str, str] = {}  # an archive's own names for "points", "colours" and "triangles"
    other_arrays: Mapping[str, np.ndarray] = {}  # those of an archive that have no row for each point


def read_npy(path: Path) -> Cloud:
    with path.open("rb") as stream:
        array = _read_array(stream, path.stat().st_size)
        if stream.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
            raise ValueError("it holds several arrays, one after another; save one cloud a file")
    return _from_array(array, [])


def read_npz(path: Path) -> Cloud:
    arrays: dict[str, np.ndarray] = {}
    unreadable: dict[str, ValueError] = {}
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks past the limit of {MAX_BYTES >> 30} GiB; save the scan alone")
            for member in archive.infolist():
                name = member.filename.removesuffix(".npy")
                with archive.open(member) as stream:
                    try:
                        arrays[name] = _read_array(stream, member.file_size)
                    except ValueError as error:
                        unreadable[name] = error
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise damaged(f"not a whole NPZ archive: {error}") from error

    names = {name.lower(): name for name in [*arrays, *unreadable]}
    key = next(iter(names) if len(names) == 1 else (key for key in _POINT_KEYS if key in names), None)
    if key is None and not set(AXES) <= names.keys():
        raise ValueError(f"it holds the arrays {excerpt(', '.join(names))}; name the scan 'points'")
    needed = [names[name] for name in (AXES if key is None else [key])]
    for name in unreadable.keys() & needed:
        raise unreadable[name]
    parts = [arrays.pop(name) for name in needed]
    array = np.stack([part.ravel() for part in parts], axis=1) if key is None else parts[0]
    cloud = _from_archive(array, arrays, {} if key is None else {"points": needed[0]})
    return replace(cloud, unread=tuple(unreadable))


def write_npy(path: Path, cloud: Cloud) -> list[str]:
    """An array like the one that was read, with its type and columns. From another format, (N, 3) float64."""
    layout, holds, lost = cloud.layout, ["colours"], []
    if not isinstance(layout, _Layout) or layout.keys:
        array, holds, lost = _like(layout, cloud.points), [], list(cloud.fields)
    elif layout.dtype.names:
        columns = to_columns(cloud, flat=False)
        stored = next(layout.dtype[name] for name in layout.dtype.names if name.lower() == "x")
        columns.update({axis: columns[axis].astype(_floating(stored)) for axis in AXES})
        fields = [(name, values.dtype, values.shape[1:]) for name, values in columns.items()]
        array = np.rec.fromarrays(list(columns.values()), dtype=fields, shape=len(cloud.points))
        holds.append(MARK)
    else:
        array = _like(layout, np.stack(list(to_columns(replace(cloud, generated=None)).values()), axis=1))
    with path.open("wb") as stream:  # numpy's own writing hides why a write failed
        array = np.ascontiguousarray(array)
        npy.write_array_header_1_0(stream, npy.header_data_from_array_1_0(array))
        stream.write(array.data)
    return not_kept(cloud, holds, [name for name in lost if cloud.colours is None or name not in CHANNELS])


def write_npz(path: Path, cloud: Cloud) -> list[str]:
    layout = cloud.layout if isinstance(cloud.layout, _Layout) else _Layout(cloud.points.dtype, ())
    fields = {
        name: values.astype(str) if values.dtype == object else values
        for name, values in cloud.fields.items()
    }
    ours = {"colours": cloud.colours, "triangles": cloud.triangles, "generated": cloud.generated}
    ours["points"] = _like(layout, cloud.points)
    for key, names in (("colours", CHANNELS), ("normals", NORMALS)):
        if set(names) <= fields.keys():
            ours[key] = np.stack([fields.pop(name) for name in names], axis=1)
    named = {layout.keys.get(key, key): array for key, array in ours.items() if array is not None}
    fields = dict(zip(distinct(fields, taken=named), fields.values(), strict=True))
    arrays = {**layout.other_arrays, **fields, **named}
    if len(arrays) > 1 and layout.keys.get("points", "points").lower() not in _POINT_KEYS:
        arrays["points"] = arrays.pop(layout.keys["points"])  # beside others, only this name is certain
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                npy.write_array(stream, array, allow_pickle=False)
    return not_kept(cloud, ["colours", DEEP_COLOURS, "faces", MARK, "the archive's other arrays"])


def _read_array(stream: IO[bytes], size: int) -> np.ndarray:
    """Read an array from `size` bytes, checking its header first: numpy allocates whatever that claims."""
    try:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        )
        shape, _, dtype = read_header(stream)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise ValueError(
            "it has no valid NPY header; check its extension, or save it with numpy.save"
        ) from error
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are unsafe to load; save a plain (N, 3) array")
    if min(shape, default=0) < 0:
        raise damaged(f"its shape is {shape}")
    check_whole(math.prod(shape) * dtype.itemsize, min(size - stream.tell(), MAX_BYTES), "bytes")
    check_limit(max(shape, default=0))
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)


def _from_array(array: np.ndarray, further: list[Column]) -> Cloud:
    layout = _Layout(array.dtype, array.shape)
    if names := array.dtype.names:
        columns = [(name, array.ravel()[name]) for name in names]
        flat = [
            (name, values.reshape(array.size, -1) if values.ndim > 2 else values) for name, values in columns
        ]
        return replace(from_columns(flat + further), layout=layout)
    rows = _as_rows(array)
    extra = list(rows.T[3:])
    labels = conventional_names(extra, [unnamed(i) for i in range(3, rows.shape[1])])
    points = np.ascontiguousarray(rows[:, :3], dtype=np.float64)
    return replace(with_attributes(points, [*zip(labels, extra, strict=True), *further]), layout=layout)


def _as_rows(array: np.ndarray) -> np.ndarray:
    """(N, C) from that, from (3, N), or from a batch of one."""
    if array.dtype.kind not in "fiu":
        raise ValueError(f"it holds {excerpt(str(array.dtype))}, not real numbers; save a plain (N, 3) array")
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if _is_channels_first(array.shape):
        array = array.T
    if array.ndim != 2 or not 3 <= array.shape[1] <= WIDEST_ROW:
        raise ValueError(
            f"it holds an array of shape {array.shape}, not (N, 3); "
            "save one cloud a file, and reshape an image of points to (-1, 3)"
        )
    return array


def _from_archive(array: np.ndarray, arrays: dict[str, np.ndarray], keys: dict[str, str]) -> Cloud:
    """The cloud in `array`, with those of the other `arrays` that belong to its points."""
    count = array.size if array.dtype.names else len(_as_rows(array))
    columns: list[Column] = []
    triangles, others = None, {}
    for name, values in arrays.items():
        indices = values.dtype.kind in "iu" and values.shape[1:] == (3,) and len(values) > 0
        if name.lower() in _FACE_KEYS and indices and 0 <= values.min() <= values.max() < count:
            triangles, keys["triangles"] = values.astype(np.int64), name
        elif name.lower() in _TRIPLES and values.shape == (count, 3) and is_numeric(values):
            columns += zip(_TRIPLES[name.lower()], values.T, strict=True)
            keys.setdefault("normals" if name.lower() == "normals" else "colours", name)
        elif values.ndim in (1, 2) and len(values) == count and values.dtype.kind in "fiubU":
            columns.append((name, values))
        else:
            others[name] = values
    cloud = _from_array(array, columns)
    layout = cloud.layout._replace(keys={"points": "points"} | keys, other_arrays=others)
    return replace(cloud, triangles=triangles, layout=layout)


def _like(layout: object, rows: np.ndarray) -> np.ndarray:
    """(N, C) `rows` in the type and arrangement of the array that was read, if one was."""
    if not isinstance(layout, _Layout) or layout.dtype.names:
        return rows
    rows = rows.astype(_floating(layout.dtype))
    rows = rows.T if _is_channels_first(layout.shape[-2:]) else rows
    return rows[None] if len(layout.shape) == 3 else rows


def _is_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and shape[0] == 3 and shape[1] > WIDEST_ROW


def _floating(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.kind == "f" else np.dtype(np.float64)
