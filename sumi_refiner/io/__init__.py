"""Point and mesh files, chosen by extension. A file that cannot be read right raises `ValueError`."""

import csv
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from sumi_refiner._atomic import atomic_path
from sumi_refiner.io import arrays, kitti, las, meshes, pcd, ply, text
from sumi_refiner.io._columns import Columns, parse_columns
from sumi_refiner.io.cloud import MAX_BYTES, MAX_POINTS, Cloud, check_limit, damaged
from sumi_refiner.io.objects import as_points

__all__ = [
    "MAX_BYTES",
    "MAX_POINTS",
    "READ_SUFFIXES",
    "WRITE_SUFFIXES",
    "Cloud",
    "as_points",
    "read_cloud",
    "read_mesh",
    "read_points",
    "write_cloud",
    "write_points",
]

_READERS: dict[str, Callable[..., Cloud]] = {
    ".ply": ply.read,
    ".pcd": pcd.read,
    **dict.fromkeys([".las", ".laz"], las.read),
    **dict.fromkeys(text.SUFFIXES, text.read),
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
    ".bin": kitti.read,
    ".obj": meshes.read_obj,
    ".off": meshes.read_off,
    ".stl": meshes.read_stl,
}
_WRITERS: dict[str, Callable[[Path, Cloud], list[str]]] = {
    ".ply": ply.write,
    ".pcd": pcd.write,
    **dict.fromkeys([".las", ".laz"], las.write),
    **dict.fromkeys(text.SUFFIXES, text.write),
    ".npy": arrays.write_npy,
    ".npz": arrays.write_npz,
}
# How a format's files start. A mislabelled one can otherwise pass for a table or for KITTI's rows.
_SIGNATURES = {
    rb"ply\s": (".ply",),
    rb"# \.PCD|VERSION 0?\.\d\s+FIELDS": (".pcd",),
    rb"LASF": (".las", ".laz"),
    rb"\x93NUMPY": (".npy",),
    rb"C?OFF\s+\d": (".off",),
    rb"(?:(?:#|mtllib |[og] ).*\n|\r?\n)*v(?: +[-.\de]+){3}": (".obj",),
    rb"solid.*\s+facet": (".stl",),
}
_Z_UP_SUFFIXES = (".las", ".laz", ".bin")

READ_SUFFIXES = tuple(_READERS)
WRITE_SUFFIXES = tuple(_WRITERS)
COLUMN_SUFFIXES = (*text.SUFFIXES, ".bin")


def read_points(path: str | os.PathLike[str], *, columns: Columns | None = None) -> np.ndarray:
    """The finite points of a file, or a mesh's vertices, as (N, 3) float64."""
    return read_cloud(path, columns=columns).finite().points


def read_mesh(path: str | os.PathLike[str]) -> tuple[np.ndarray, np.ndarray | None]:
    """The (V, 3) float64 vertices of a file and its (F, 3) int64 triangles, None for a point cloud."""
    cloud = read_cloud(path).finite()
    return cloud.points, cloud.triangles


def read_cloud(path: str | os.PathLike[str], *, columns: Columns | None = None) -> Cloud:
    """Every stored row of a file, the non-finite ones too, with all that belongs to them.

    `columns` is for a table or a .bin file: the three that hold x, y and z, by name or by number from 1
    ("E,N,H" or [2, 3, 4]), or a name for each column in turn ("id,x,y,z").
    """
    path = Path(path)
    try:
        _check_file(path)
        if columns is not None and path.suffix.lower() not in COLUMN_SUFFIXES:
            raise ValueError("its format fixes where x, y and z are, so leave out --columns")
        options = {} if columns is None else {"columns": parse_columns(columns)}
        with np.errstate(all="ignore"):  # files hold signalling NaNs, which warn when they are widened
            return _checked(_READERS[path.suffix.lower()](path, **options))
    except (UnicodeError, csv.Error) as error:
        raise ValueError(f"cannot read {path}: {damaged(str(error))}") from error
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def write_points(path: str | os.PathLike[str], points: ArrayLike) -> None:
    """Write (N, 3) points, or whatever else `as_points` takes. The file appears whole or not at all."""
    write_cloud(path, Cloud(as_points(points).astype(np.float64, copy=False)))


def write_cloud(path: str | os.PathLike[str], cloud: Cloud) -> list[str]:
    """Write all of a cloud that the format can hold. Return notes on what it cannot, and on float64."""
    path = Path(path)
    check_output_suffix(path)
    if cloud.points.shape[1:] != (3,) or not len(cloud.points):
        raise ValueError(f"cannot write {path}: points must be (N, 3) with N > 0, got {cloud.points.shape}")
    for name, values in cloud.fields.items():
        if len(values) != len(cloud.points):
            raise ValueError(f"cannot write {path}: {name} has {len(values)} rows, not {len(cloud.points)}")
    with atomic_path(path) as temporary, np.errstate(all="ignore"):
        return _WRITERS[path.suffix.lower()](temporary, cloud)


def check_output_suffix(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise ValueError(f"cannot write {path}: end its name in one of {' '.join(WRITE_SUFFIXES)}")


def default_up(path: str | os.PathLike[str]) -> str:
    """The format's convention: z for LAS and KITTI files, and y for the rest, which have none."""
    return "z" if Path(path).suffix.lower() in _Z_UP_SUFFIXES else "y"


def _check_file(path: Path) -> None:
    suffix, size = path.suffix.lower(), path.stat().st_size
    if not path.is_file():
        raise ValueError("it is not a regular file")
    if suffix not in _READERS:
        raise ValueError(f"its extension is none of {' '.join(READ_SUFFIXES)}; convert or rename it")
    if size == 0:
        raise ValueError("it is empty; copy or export it again")
    if size > MAX_BYTES:
        raise ValueError(f"it is past the limit of {MAX_BYTES >> 30} GiB; crop it to one object or thin it")
    with path.open("rb") as stream:
        start = stream.read(256)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, not the data; run `git lfs pull`")
    for signature, suffixes in _SIGNATURES.items():
        if suffix not in suffixes and re.match(signature, start):
            raise ValueError(f"it holds {suffixes[0][1:].upper()} data; rename it to end in {suffixes[0]}")


def _checked(cloud: Cloud) -> Cloud:
    check_limit(len(cloud.points))  # for the formats that state no count
    if not (np.isfinite(cloud.points[:1]).sum() == 3 or np.isfinite(cloud.points).all(axis=1).any()):
        raise ValueError("it holds no finite point; export it again")
    if cloud.triangles is None:
        return cloud
    if not len(cloud.triangles):
        return replace(cloud, triangles=None)
    if cloud.triangles.min() < 0 or cloud.triangles.max() >= len(cloud.points):
        raise damaged("a face uses a vertex that is not there")
    return cloud
