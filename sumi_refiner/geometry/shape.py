"""A complete shape, as a mesh or as a cloud, and points on its surface."""

from typing import NamedTuple

import numba
import numpy as np

from sumi_refiner.geometry.box import Box


class Shape(NamedTuple):
    """`vertices` (V, 3) float32 with y up, and `triangles` (F, 3) int32, or None for a cloud."""

    vertices: np.ndarray
    triangles: np.ndarray | None


def unit_shape(vertices: np.ndarray, triangles: np.ndarray | None) -> Shape:
    """Centre a shape on its bounding box and scale its longest side to 1."""
    box = Box.around(vertices)
    if not (np.isfinite(box.size) and box.size > 0):
        raise ValueError("the shape has no finite extent: its points coincide, or some are not finite")
    return Shape(
        np.ascontiguousarray(box.enter(vertices), dtype=np.float32),
        None if triangles is None else np.ascontiguousarray(triangles, dtype=np.int32),
    )


def surface_points(shape: Shape, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw (count, 3) float32 points: by area from a mesh, and with as few repeats as can be from a cloud."""
    if shape.triangles is None:
        return shape.vertices[np.resize(rng.permutation(len(shape.vertices)), count)]
    return _sample_triangles(shape.vertices[shape.triangles], rng.random((count, 3), dtype=np.float32))


@numba.njit(cache=True, nogil=True)
def _sample_triangles(corners: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Turn (N, 3) uniform numbers into points on (F, 3, 3) triangles, one from each Nth of the area."""
    area_so_far = np.empty(len(corners))
    total = 0.0
    for face, (a, b, c) in enumerate(corners):
        ux, uy, uz = b[0] - a[0], b[1] - a[1], b[2] - a[2]
        vx, vy, vz = c[0] - a[0], c[1] - a[1], c[2] - a[2]
        total += np.sqrt((uy * vz - uz * vy) ** 2 + (uz * vx - ux * vz) ** 2 + (ux * vy - uy * vx) ** 2)
        area_so_far[face] = total

    points = np.empty_like(uniform)
    face = 0
    for row in range(len(uniform)):
        while face < len(corners) - 1 and area_so_far[face] < (row + uniform[row, 0]) * total / len(uniform):
            face += 1
        s, t = uniform[row, 1], uniform[row, 2]
        if s + t > 1:
            s, t = 1 - s, 1 - t
        for axis in range(3):
            origin = corners[face, 0, axis]
            points[row, axis] = (
                origin + s * (corners[face, 1, axis] - origin) + t * (corners[face, 2, axis] - origin)
            )
    return points
