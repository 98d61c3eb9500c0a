"""A scan, cleaned and carried into the frame that the network reads."""

from dataclasses import dataclass

import numpy as np

from sumi_refiner.geometry.axes import Up, upright
from sumi_refiner.geometry.box import Box
from sumi_refiner.geometry.shape import surface_points, unit_shape
from sumi_refiner.io import Cloud
from sumi_refiner.pipeline.cleaning import is_plain_part, stray_points, without_padding

NETWORK_POINTS = 2048
FEWEST_POINTS = 4

_SAMPLE_POINTS = 2560  # so that the network's share is left once strays and some repeats are gone
# Rounding to this grid removes what differs between units and offsets. The network's farthest point
# sampling could turn a difference in the last bit into another result.
_GRID = 2**16


@dataclass(frozen=True)
class Scan:
    """What `prepare` makes of a cloud."""

    measured: Cloud
    """The cloud without its non-finite rows and zero padding."""
    stray: np.ndarray
    """(N,) bool: far points, which the network is not shown."""
    non_finite: int
    padding: int
    sample: np.ndarray
    """(n, 3) float32 in the network's frame: y up, centred on their box, whose longest side is 1."""
    seed: int
    rotation: np.ndarray
    centre: np.ndarray
    size: float

    def restore(self, points: np.ndarray) -> np.ndarray:
        """Carry (M, 3) points from the network's frame into the scan's, in float64."""
        return _product(points.astype(np.float64), self.rotation.T) * self.size + self.centre


def prepare(cloud: Cloud, *, up: Up = "y", seed: int = 0) -> Scan:
    """Clean a cloud and choose the points that the network will see: from a mesh, points of its surface."""
    if seed < 0:
        raise ValueError(f"seed must not be negative, got {seed}")
    rotation, rng = upright(up), np.random.default_rng(seed)
    finite = cloud.finite()
    measured = without_padding(finite)
    evidence = measured.evidence()
    stray = np.zeros(len(evidence), dtype=bool)
    sample, stray[evidence] = _sample(
        Cloud(measured.points, triangles=measured.triangles).select(evidence), rng
    )

    centre, size = Box.around(sample)
    if size == 0:
        raise ValueError("its faces have no area; export its points alone")
    sample = np.rint(_product((sample - centre) / size, rotation) * _GRID) / _GRID
    centred = sample - sample.mean(axis=0)
    _, squared_breadth, squared_length = np.linalg.eigvalsh(_product(centred.T, centred))
    if squared_breadth < 1e-8 * squared_length:
        raise ValueError("its points lie on one line; check that x, y and z are the coordinates, in one unit")
    return Scan(
        measured,
        stray,
        non_finite=len(cloud.points) - len(finite.points),
        padding=len(finite.points) - len(measured.points),
        sample=sample.astype(np.float32),
        seed=seed,
        rotation=rotation,
        centre=centre,
        size=size,
    )


def _sample(cloud: Cloud, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """(n, 3) float64 points of the object, and the (N,) mask of the cloud's stray rows."""
    points = cloud.points
    rows = rng.choice(len(points), min(len(points), _SAMPLE_POINTS), replace=False)
    rows = rows[np.sort(np.unique(points[rows], axis=0, return_index=True)[1])]
    if len(rows) < FEWEST_POINTS:
        raise ValueError(
            f"it has {len(rows)} distinct finite points, too few to show a shape; use a fuller scan"
        )
    if np.abs(points[rows]).max() > 1e300:
        raise ValueError("its coordinates are too large to be measurements; check the file")
    stray = stray_points(points, rows)
    if cloud.triangles is not None:
        if stray.any() and is_plain_part(points, cloud.triangles, stray):
            stray[:] = False
        mesh = cloud.select(~stray)
        # A few faces among many loose points are not the object's surface.
        if mesh.triangles is not None and 2 * np.count_nonzero(np.bincount(mesh.triangles.ravel())) >= len(
            mesh.points
        ):
            surface = surface_points(unit_shape(mesh.points, mesh.triangles), _SAMPLE_POINTS, rng)
            return Box.around(mesh.points).leave(surface), stray
    return points[rows[~stray[rows]]], stray


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right` without BLAS, whose idle threads would spin on the cores that the network needs."""
    return np.einsum("ij,jk->ik", left, right)
