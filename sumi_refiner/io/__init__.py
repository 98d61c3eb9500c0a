"""Point and mesh files, chosen by extension. A file that cannot be read right raises `ValueError`."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from sumi_refiner._atomic import atomic_path
from sumi_refiner.io import arrays, las, meshes, pcd, ply, text
from sumi_refiner.io.cloud import MAX_BYTES, MAX_POINTS, Cloud, check_limit, damaged

__all__ = [
    "MAX_BYTES",
    "MAX_POINTS",
    "READ_SUFFIXES",
    "WRITE_SUFFIXES",
    "Cloud",
    "atomic_path",
    "default_up",
    "read_cloud",
    "read_mesh",
    "read_points",
    "write_cloud",
    "write_points",
]

_READERS: dict[str, Callable[[Path], Cloud]] = {
    ".ply": ply.read,
    ".pcd": pcd.read,
    **dict.fromkeys([".las", ".laz"], las.read),
    **dict.fromkeys([".xyz", ".txt", ".csv", ".pts"], text.read),
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
    ".bin": arrays.read_kitti,
    ".obj": meshes.read_obj,
    ".off": meshes.read_off,
    ".stl": meshes.read_stl,
}
_WRITERS: dict[str, Callable[[Path, Cloud], None]] = {
    ".ply": ply.write,
    ".pcd": pcd.write,
    **dict.fromkeys([".las", ".laz"], las.write),
    **dict.fromkeys([".xyz", ".txt", ".csv", ".pts"], text.write),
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


def read_points(path: str | os.PathLike[str]) -> np.ndarray:
    """The finite points of a file, or a mesh's vertices, as (N, 3) float64."""
    return read_cloud(path).finite().points


def read_mesh(path: str | os.PathLike[str]) -> tuple[np.ndarray, np.ndarray | None]:
    """The (V, 3) float64 vertices of a file and its (F, 3) int64 triangles, None for a point cloud."""
    cloud = read_cloud(path).finite()
    return cloud.points, cloud.triangles


def read_cloud(path: str | os.PathLike[str]) -> Cloud:
    """Every stored row of a file, the non-finite ones too, with its colours and triangles."""
    path = Path(path)
    try:
        _check_file(path)
        with np.errstate(all="ignore"):  # files hold signalling NaNs, which warn when they are widened
            return _checked(_READERS[path.suffix.lower()](path))
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def write_points(path: str | os.PathLike[str], points: ArrayLike) -> None:
    """Write (N, 3) points. The file appears whole or not at all."""
    write_cloud(path, Cloud(np.asarray(points, dtype=np.float64)))


def write_cloud(path: str | os.PathLike[str], cloud: Cloud) -> None:
    """Write points, with their colours and the mark on generated ones where the format holds them."""
    path = Path(path)
    if path.suffix.lower() not in _WRITERS:
        raise ValueError(f"cannot write {path}: end its name in one of {' '.join(WRITE_SUFFIXES)}")
    if cloud.points.shape[1:] != (3,) or not len(cloud.points):
        raise ValueError(f"cannot write {path}: points must be (N, 3) with N > 0, got {cloud.points.shape}")
    with atomic_path(path) as temporary, np.errstate(all="ignore"):
        _WRITERS[path.suffix.lower()](temporary, cloud)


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
    if not np.isfinite(cloud.points).all(axis=1).any():
        raise ValueError("it holds no finite point; export it again")
    if cloud.triangles is None:
        return cloud
    if not len(cloud.triangles):
        return Cloud(cloud.points, cloud.colours)
    if cloud.triangles.min() < 0 or cloud.triangles.max() >= len(cloud.points):
        raise damaged("a face uses a vertex that is not there")
    return cloud
