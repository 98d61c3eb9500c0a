"""A pinhole depth camera."""

from typing import NamedTuple

import numba
import numpy as np

from sumi_refiner.geometry.axes import camera_axes
from sumi_refiner.geometry.shape import Shape


class Camera(NamedTuple):
    """A camera that looks at the origin. Angles are in radians, and `pixel` is a pixel's size there."""

    azimuth: float
    elevation: float
    distance: float = 2.2
    pixel: float = 0.012


def depth_scan(shape: Shape, camera: Camera) -> np.ndarray:
    """The (N, 3) float32 points that `camera` sees of a shape of about unit size, in the shape's frame."""
    right, up, back = camera_axes(camera.azimuth, camera.elevation)
    axes = np.stack([right, up, -back])
    position = camera.distance * back
    focal = camera.distance / camera.pixel

    x, y, depth = axes @ (shape.vertices - position).T
    column, row = focal * x / depth, focal * y / depth
    corner = np.floor(column.min()), np.floor(row.min())
    column, row = column - corner[0], row - corner[1]
    if shape.triangles is None:
        return shape.vertices[_unoccluded(column, row, depth, camera.pixel)]

    nearness = np.zeros((int(column.max()) + 1, int(row.max()) + 1))
    _rasterise(column, row, 1 / depth, shape.triangles, nearness)
    u, v = np.nonzero(nearness)
    rays = np.stack([(u + corner[0]) / focal, (v + corner[1]) / focal, np.ones(len(u))], axis=-1)
    return ((rays / nearness[u, v, None]) @ axes + position).astype(np.float32)


def _unoccluded(column: np.ndarray, row: np.ndarray, depth: np.ndarray, pixel: float) -> np.ndarray:
    """Mark the points of a cloud that lie on the surface nearest to the camera."""
    # A cloud has gaps. Cells grow until they hold enough points that the back rarely shows through.
    cell_size = 1.0
    while True:
        cells = (column // cell_size).astype(int) * (int(row.max()) + 1) + (row // cell_size).astype(int)
        if len(cells) >= min(20, len(cells)) * np.count_nonzero(np.bincount(cells)):
            break
        cell_size *= 1.4
    front = np.full(cells.max() + 1, np.inf)
    np.minimum.at(front, cells, depth)
    return depth <= front[cells] + 2 * cell_size * pixel


@numba.njit(cache=True, nogil=True)
def _rasterise(
    column: np.ndarray, row: np.ndarray, inverse_depth: np.ndarray, triangles: np.ndarray, image: np.ndarray
) -> None:
    """Keep in `image` each pixel's largest inverse depth, which is linear across a projected triangle."""
    for a, b, c in triangles:
        du1, dv1 = column[b] - column[a], row[b] - row[a]
        du2, dv2 = column[c] - column[a], row[c] - row[a]
        determinant = du1 * dv2 - du2 * dv1
        if determinant == 0:
            continue
        rise1, rise2 = inverse_depth[b] - inverse_depth[a], inverse_depth[c] - inverse_depth[a]
        first_u, last_u = min(column[a], column[b], column[c]), max(column[a], column[b], column[c])
        first_v, last_v = min(row[a], row[b], row[c]), max(row[a], row[b], row[c])
        reciprocal = 1 / determinant
        for u in range(int(np.ceil(first_u)), int(last_u) + 1):
            for v in range(int(np.ceil(first_v)), int(last_v) + 1):
                du, dv = u - column[a], v - row[a]
                s, t = (du * dv2 - du2 * dv) * reciprocal, (du1 * dv - du * dv1) * reciprocal
                if s >= 0 and t >= 0 and s + t <= 1:
                    image[u, v] = max(image[u, v], inverse_depth[a] + s * rise1 + t * rise2)
