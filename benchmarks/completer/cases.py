"""Simulated scans in the poses and states that people bring, and the scores of the surface added to them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from sumi_refiner.data.scanner import Camera, depth_scan
from sumi_refiner.geometry.axes import camera_axes
from sumi_refiner.geometry.shape import Shape, surface_points

KINDS = ("upright", "camera", "turned", "holes", "whole", "noisy", "sparse")
# In shares of the object's longest side.
REPEAT, RIGHT, WRONG = 0.01, 0.02, 0.05


class Case(NamedTuple):
    scan: np.ndarray
    truth: np.ndarray


class Added(NamedTuple):
    """The F-score of the new points against the true surface that the scan lacks, and shares of points."""

    hidden_f: float
    wrong: float
    repeats: float
    count: int
    cd_l1: float


def cases(shapes: Sequence[Shape], kind: str) -> Iterator[Case]:
    """One scan of each shape. The kinds that are depth scans share their views."""
    for number, shape in enumerate(shapes):
        rng = np.random.default_rng(number)
        camera = Camera(rng.uniform(0, 2 * np.pi), np.radians(rng.uniform(0, 50)))
        scan, truth = depth_scan(shape, camera), surface_points(shape, 16384, rng)
        if len(scan) < 64:
            continue
        pose, shift = Rotation.from_euler("y", rng.uniform(0, 2 * np.pi)).as_matrix(), rng.uniform(-50, 50, 3)
        if kind == "camera":
            pose, shift = camera_axes(*camera[:2]).T * [1, -1, -1], np.array([0, 0, camera.distance])
        elif kind == "turned":
            pose = Rotation.from_quat(rng.normal(size=4)).as_matrix()
        elif kind in ("holes", "whole"):
            scan = rng.permutation(surface_points(shape, 60_000, rng))
            scan = scan[distances(scan, scan[:3]) > 0.12] if kind == "holes" else scan
        elif kind == "noisy":
            scan = scan + rng.normal(0, 0.005, scan.shape)
        elif kind == "sparse":
            scan = rng.permutation(scan)[:300]
        yield Case(scan @ pose + shift, truth @ pose + shift)


def distances(queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    return KDTree(points, balanced_tree=False, compact_nodes=False).query(queries)[0]


def chamfer(cloud: np.ndarray, truth: np.ndarray) -> float:
    """CD-L1 x 1000 of at most as many points as the truth has."""
    cloud = np.random.default_rng(0).permutation(cloud)[: len(truth)]
    return 500 * (distances(cloud, truth).mean() + distances(truth, cloud).mean())


def score_added(case: Case, generated: np.ndarray) -> tuple[Added, np.ndarray, np.ndarray]:
    """The scores of (M, 3) points, the (M,) mask of the new ones, and which of those are right."""
    is_new = distances(generated, case.scan) > REPEAT
    new, hidden = generated[is_new], case.truth[distances(case.truth, case.scan) > REPEAT]
    errors = distances(new, case.truth)
    f_score, wrong = 0.0, np.nan
    if len(new) and len(hidden):
        precision, recall = (errors < RIGHT).mean(), (distances(hidden, new) < RIGHT).mean()
        f_score, wrong = 2 * precision * recall / max(precision + recall, 1e-12), (errors > WRONG).mean()
    repeats = 1 - is_new.mean() if len(generated) else np.nan
    whole = chamfer(np.concatenate([case.scan, generated]), case.truth)
    return Added(f_score, wrong, repeats, len(generated), whole), is_new, errors < RIGHT
