"""A scan, cleaned and carried into the frame that the network reads."""

from dataclasses import dataclass

import numpy as np

from sumi_refiner.geometry.axes import Up, Vector, position, upright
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
_DETAIL_POINTS, _MESH_DETAIL_POINTS = 100_000, 30_000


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
    detail: np.ndarray
    """(m, 3) float32 in the same frame: many more distinct points, in random order."""
    detail_rows: np.ndarray | None
    """(m,) their rows in `measured`, unless they were drawn from the faces of a mesh."""
    point_count: int
    """How many points `detail` stands for."""
    sensor: np.ndarray | None
    """(3,) where the scanner stood, in the same frame."""
    up_is_known: bool
    seed: int
    rotation: np.ndarray
    centre: np.ndarray
    size: float

    def enter(self, points: np.ndarray) -> np.ndarray:
        """Carry (M, 3) points from the scan's frame into the network's, in float64."""
        return _product((points - self.centre) / self.size, self.rotation)

    def restore(self, points: np.ndarray) -> np.ndarray:
        """Carry (M, 3) points from the network's frame into the scan's, in float64."""
        return self.turn_back(points.astype(np.float64)) * self.size + self.centre

    def turn_back(self, vectors: np.ndarray) -> np.ndarray:
        """Carry (M, 3) directions from the network's frame into the scan's."""
        return _product(vectors, self.rotation.T)


def prepare(cloud: Cloud, *, up: Up | None = None, sensor: Vector | None = None, seed: int = 0) -> Scan:
    """Clean a cloud and choose the points that the network will see: from a mesh, points of its surface.

    Without a `sensor`, the cloud's own viewpoint is used, if it has one.
    """
    if seed < 0:
        raise ValueError(f"seed must not be negative, got {seed}")
    rotation, rng = upright("y" if up is None else up), np.random.default_rng(seed)
    if sensor is None and cloud.viewpoint is not None and np.isfinite(cloud.viewpoint[:3]).all():
        sensor = cloud.viewpoint[:3]
    place = None if sensor is None else position("sensor", sensor)
    finite = cloud.finite()
    measured = without_padding(finite)
    evidence = measured.evidence()
    stray = np.zeros(len(evidence), dtype=bool)
    sample, stray[evidence], mesh = _sample(
        Cloud(measured.points, triangles=measured.triangles).select(evidence), rng
    )

    centre, size = Box.around(sample)
    if size == 0:
        raise ValueError("its faces have no area; export its points alone")

    def entered(points: np.ndarray) -> np.ndarray:
        return np.rint(_product((points - centre) / size, rotation) * _GRID) / _GRID

    sample = entered(sample)
    centred = sample - sample.mean(axis=0)
    _, squared_breadth, squared_length = np.linalg.eigvalsh(_product(centred.T, centred))
    if squared_breadth < 1e-8 * squared_length:
        raise ValueError("its points lie on one line; check that x, y and z are the coordinates, in one unit")

    if mesh is None:
        rows = np.flatnonzero(evidence & ~stray)
        count, rows = len(rows), rng.choice(rows, min(len(rows), _DETAIL_POINTS), replace=False)
        detail = entered(measured.points[rows])
    else:
        count, detail = (
            _MESH_DETAIL_POINTS,
            entered(rng.permutation(_surface(mesh, _MESH_DETAIL_POINTS, rng))),
        )
    # Repeats would pass for density. Three whole numbers of 21 bits make one key.
    keys = (detail.clip(-15, 15) * _GRID).astype(np.int64) @ np.array([1, 2**21, 2**42])
    distinct = np.sort(np.unique(keys, return_index=True)[1])
    return Scan(
        measured,
        stray,
        non_finite=len(cloud.points) - len(finite.points),
        padding=len(finite.points) - len(measured.points),
        sample=sample.astype(np.float32),
        detail=detail[distinct].astype(np.float32),
        detail_rows=rows[distinct] if mesh is None else None,
        point_count=count * len(distinct) // len(detail),
        sensor=None if place is None else _product((place[None] - centre) / size, rotation)[0],
        up_is_known=up is not None,
        seed=seed,
        rotation=rotation,
        centre=centre,
        size=size,
    )


def _sample(cloud: Cloud, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, Cloud | None]:
    """(n, 3) float64 points of the object, the (N,) mask of stray rows, and its mesh if it is one."""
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
            return _surface(mesh, _SAMPLE_POINTS, rng), stray, mesh
    return points[rows[~stray[rows]]], stray, None


def _surface(mesh: Cloud, count: int, rng: np.random.Generator) -> np.ndarray:
    return Box.around(mesh.points).leave(surface_points(unit_shape(mesh.points, mesh.triangles), count, rng))


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right` without BLAS, whose idle threads would spin on the cores that the network needs."""
    return np.einsum("ij,jk->ik", left, right)
