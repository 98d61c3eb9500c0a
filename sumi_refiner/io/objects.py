"""Clouds that people hold in Python. Other libraries' types are known by their attributes, not imported."""

from typing import Any

import numpy as np

from sumi_refiner.io._fields import from_columns
from sumi_refiner.io.cloud import Cloud

WIDEST_ROW = 16  # anything wider is an image or a batch, not a point with its attributes


def as_points(value: Any, name: str = "points") -> np.ndarray:
    """The (N, 3) coordinates of one cloud, in their own floating type, or float64 for whole numbers.

    `value` is an array or tensor of shape (N, 3), (N, 3 + further columns) or (H, W, 3); a table or record
    array with columns x, y and z; an `io.Cloud`; or a cloud or mesh of Open3D, trimesh, pytorch3d or laspy.
    No row is dropped. Errors call the value `name`.
    """
    return points_and_triangles(value, name)[0]


def points_and_triangles(value: Any, name: str = "points") -> tuple[np.ndarray, np.ndarray | None]:
    """What `as_points` gives, and the (F, 3) int64 triangles of a mesh."""
    held, faces = _unwrapped(value, name)
    try:
        array = _as_array(held)
    except (TypeError, ValueError):
        array = np.empty((), object)
    if array.dtype.names:
        try:
            array = from_columns([(field, array[field].ravel()) for field in array.dtype.names]).points
        except ValueError as error:
            raise ValueError(f"cannot use {name}: {error}") from error
    if array.dtype.kind not in "fiu":
        raise ValueError(
            f"{name} must be an (N, 3) array of numbers, or a cloud or mesh of Open3D, trimesh or pytorch3d, "
            f"got {type(value).__name__}; io.read_points reads a file"
        )
    if array.ndim not in (2, 3) or not 3 <= array.shape[-1] <= WIDEST_ROW:
        remedy = ", which looks channels-first: transpose it" if array.shape[-2:-1] == (3,) else ""
        raise ValueError(f"{name} must be (N, 3), (N, 3 + more) or (H, W, 3), got {array.shape}{remedy}")
    points = array[..., :3].reshape(-1, 3)
    triangles = None if faces is None or not len(faces) else _as_array(faces).astype(np.int64)
    return points if points.dtype.kind == "f" else points.astype(np.float64), triangles


def _unwrapped(value: Any, name: str) -> tuple[Any, Any]:
    """Whatever holds the coordinates, and whatever holds the triangles."""
    if isinstance(value, Cloud):
        return value.points, value.triangles
    if hasattr(value, "to_records"):  # pandas, whose unnamed columns are numbered
        return value.to_records(index=False) if isinstance(value.columns[0], str) else value, None
    if hasattr(value, "points_list") or hasattr(value, "verts_list"):  # pytorch3d
        if len(value) != 1:
            raise ValueError(f"{name} holds {len(value)} clouds; pass one at a time")
        if hasattr(value, "points_list"):
            return value.points_list()[0], None
        return value.verts_list()[0], value.faces_list()[0]
    if hasattr(value, "vertices"):  # trimesh, whose `triangles` are coordinates, and Open3D's meshes
        return value.vertices, value.faces if hasattr(value, "faces") else getattr(value, "triangles", None)
    if hasattr(value, "point") and "positions" in value.point:  # Open3D's tensor geometry
        return value.point["positions"], None
    if hasattr(value, "vertex") and "positions" in value.vertex:
        return value.vertex["positions"], value.triangle.indices if "indices" in value.triangle else None
    return value.xyz if hasattr(value, "xyz") else getattr(value, "points", value), None


def _as_array(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):  # torch, one of whose types numpy lacks
        value = value.detach().float() if "bfloat16" in str(value.dtype) else value.detach()
    if isinstance(value, np.ma.MaskedArray):
        return np.where(value.mask, np.nan, value.data)
    return np.asarray(value.cpu().numpy() if hasattr(value, "cpu") else value)
