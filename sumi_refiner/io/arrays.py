"""NPY and NPZ files, and KITTI's bare float32 rows."""

import math
import tokenize
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from sumi_refiner.io.cloud import (
    MAX_BYTES,
    Cloud,
    as_colours,
    check_limit,
    check_whole,
    colour_runs,
    damaged,
    excerpt,
    from_columns,
)

_POINT_KEYS = ("points", "xyz", "pts", "vertices", "coords", "pos")
_COLOUR_KEYS = ("colours", "colors", "rgb")
_WIDEST_ROW = 16  # anything wider is an image or a batch, not a point with its attributes


def read_npy(path: Path) -> Cloud:
    with path.open("rb") as stream:
        return _from_array(_read_array(stream, path.stat().st_size))


def read_npz(path: Path) -> Cloud:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename.removesuffix(".npy").lower(): member for member in archive.infolist()}

            def load(key: str) -> np.ndarray:
                with archive.open(members[key]) as stream:
                    return _read_array(stream, members[key].file_size)

            key = next(iter(members) if len(members) == 1 else (k for k in _POINT_KEYS if k in members), None)
            if key is not None:
                cloud = _from_array(load(key))
            elif {"x", "y", "z"} <= members.keys():
                cloud = _from_array(np.stack([load(axis).ravel() for axis in "xyz"], axis=1))
            else:
                raise ValueError(f"it holds the arrays {excerpt(', '.join(members))}; name the scan 'points'")
            for key in _COLOUR_KEYS:
                if key in members and (colours := load(key)).shape == cloud.points.shape:
                    return replace(cloud, colours=as_colours(colours))
            return cloud
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise damaged(f"not a whole NPZ archive: {error}") from error


def read_kitti(path: Path) -> Cloud:
    layout = "a .bin file must hold KITTI's rows of four float32 values: x, y, z and reflectance"
    count, rest = divmod(path.stat().st_size, 16)
    if rest:
        raise ValueError(f"it is truncated or has another layout: {layout}")
    check_limit(count)
    rows = np.fromfile(path, "<f4").reshape(-1, 4)
    # With no header, impossible values are the only sign of rows of another width or type.
    if (rows[:, 3] < 0).any() or (np.abs(rows[np.isfinite(rows)]) > 1e8).any():
        raise ValueError(f"it has another layout: {layout}; save it as .npy")
    return Cloud(rows[:, :3].astype(np.float64))


def write_npy(path: Path, cloud: Cloud) -> None:
    with path.open("wb") as stream:
        np.save(stream, cloud.points)


def write_npz(path: Path, cloud: Cloud) -> None:
    arrays = {"points": cloud.points, "colours": cloud.colours, "generated": cloud.generated}
    present: dict = {name: array for name, array in arrays.items() if array is not None}
    with path.open("wb") as stream:
        np.savez(stream, **present)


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
    if any(
        dtype[name].kind not in "fiub" for name in dtype.names or () if name.lower() in ("x", "y", "z")
    ) or (not dtype.names and dtype.kind not in "fiu"):
        raise ValueError(f"it holds {excerpt(str(dtype))}, not real numbers; save a plain (N, 3) array")
    if min(shape, default=0) < 0:
        raise damaged(f"its shape is {shape}")
    check_whole(math.prod(shape) * dtype.itemsize, min(size - stream.tell(), MAX_BYTES), "bytes")
    check_limit(max(shape, default=0))
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)


def _from_array(array: np.ndarray) -> Cloud:
    if names := array.dtype.names:
        numeric = [name for name in names if array.dtype[name].kind in "fiub"]
        return from_columns({name.lower(): array[name].ravel() for name in numeric})
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if array.ndim == 2 and len(array) == 3 and array.shape[1] > _WIDEST_ROW:
        array = array.T
    if array.ndim != 2 or not 3 <= array.shape[1] <= _WIDEST_ROW:
        raise ValueError(
            f"it holds an array of shape {array.shape}, not (N, 3); "
            "save one cloud a file, and reshape an image of points to (-1, 3)"
        )
    runs = colour_runs(array[:, 3:])
    colours = as_colours(array[:, 3 + runs[0] : 6 + runs[0]]) if len(runs) == 1 else None
    return Cloud(np.ascontiguousarray(array[:, :3], dtype=np.float64), colours)
