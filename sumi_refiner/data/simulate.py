"""Training pairs: what a real sensor would see of a shape, and the whole shape."""

from collections.abc import Mapping, Sequence

import numpy as np

from sumi_refiner.data.augment import block, joined, varied_shape
from sumi_refiner.data.scanner import Camera, depth_scan
from sumi_refiner.geometry.shape import Shape, surface_points

FEWEST_POINTS = 64
# How often each thing happens to an augmented scan.
SHARES = {
    "tilt": 0.2,
    "tumble": 0.04,
    "lying": 0.14,
    "whole": 0.13,
    "views": 0.1,
    "cropped": 0.1,
    "occlusion": 0.08,
    "uneven": 0.08,
    "sparse": 0.1,
    "noise": 0.2,
    "ragged": 0.14,
}


def simulate_pair(
    shapes: Sequence[Shape],
    index: int,
    rng: np.random.Generator,
    *,
    scan_points: int = 2048,
    target_points: int = 16384,
    augment: bool,
    turn: bool = True,
    shares: Mapping[str, float] = SHARES,
) -> tuple[np.ndarray, np.ndarray]:
    """Scan `shapes[index]`, which has unit size, from a random side.

    Args:
        augment: vary the shape, and add tilt, further views, occlusion, uneven or low density and noise, or
            scan the whole of it but for holes. Otherwise the scan is one clean view from up to 50 degrees
            above the horizon.
        turn: give the shape a random heading.
        shares: how often each augmentation happens.

    Returns:
        The scan (scan_points, 3), padded with zero rows, and the target (target_points, 3), in one frame.
    """
    happens = {event: augment and rng.random() < share for event, share in shares.items()}
    shape = varied_shape(shapes, index, rng) if augment else shapes[index]
    pose = _rotation(np.array([0, 1, 0]), rng.uniform(0, 2 * np.pi) if turn else 0)
    if happens["tumble"] or happens["tilt"]:
        pose = (
            _rotation(rng.normal(size=3), rng.uniform(0, np.pi) if happens["tumble"] else _tilt(rng)) @ pose
        )
    shape = Shape((shape.vertices @ pose.T).astype(np.float32), shape.triangles)

    target = surface_points(shape, target_points, rng)
    if happens["whole"]:
        scan = _with_holes(rng.permutation(surface_points(shape, 2 * scan_points, rng)), rng)
    else:
        view_count = int(rng.integers(2, 5)) if happens["views"] else 1
        scan = np.concatenate([depth_scan(shape, _random_camera(rng, augment)) for _ in range(view_count)])
    if len(scan) < FEWEST_POINTS:  # A needle or an edge-on plate slips between the pixels.
        scan = surface_points(shape, FEWEST_POINTS, rng)

    keep = np.ones(len(scan), dtype=bool)
    if happens["occlusion"]:
        distance = np.linalg.norm(scan - rng.choice(scan), axis=1)
        keep &= distance >= np.quantile(distance, rng.uniform(0.05, 0.35))
    if happens["cropped"]:  # Cutting away the table takes the object's foot with it.
        keep &= scan[:, 1] > shape.vertices[:, 1].min() + rng.uniform(0.01, 0.06)
    if happens["uneven"]:
        along = scan @ rng.normal(size=3)
        keep &= rng.random(len(scan)) < np.exp(-3 * (along - along.min()) / (np.ptp(along) + 1e-9))
    if happens["ragged"]:  # A real sensor loses patches, and its errors are shared by neighbouring pixels.
        keep &= _waves(scan, rng) < rng.uniform(0.8, 2.5)
        ray = rng.normal(size=3)
        scan = scan + np.outer(_waves(scan, rng), ray / np.linalg.norm(ray)) * rng.uniform(0.002, 0.012)
    if keep.sum() >= FEWEST_POINTS:
        scan = scan[keep]
    count = min(scan_points, int(100 * 8 ** rng.random())) if happens["sparse"] else scan_points
    scan = scan[rng.permutation(len(scan))[:count]]
    if happens["noise"]:
        scan = scan + rng.normal(0, 0.001 * 9 ** rng.random(), scan.shape)

    if happens["lying"]:  # Which way is up can be mistaken for another axis of the shape.
        over = _rotation(pose[:, rng.choice([0, 2])], rng.integers(1, 4) * np.pi / 2).astype(np.float32)
        scan, target = scan @ over, target @ over

    padded = np.zeros((scan_points, 3), dtype=np.float32)
    padded[: len(scan)] = scan
    return padded, target


def demo_scan() -> np.ndarray:
    """One depth view (N, 3) of an armchair, in metres with y up."""
    parts = [block((0.7, 0.14, 0.66), (0, 0.37, 0)), block((0.7, 0.56, 0.1), (0, 0.72, -0.28))]
    for x in (-0.3, 0.3):
        parts.append(block((0.1, 0.2, 0.56), (x, 0.54, 0.05)))
        parts += [block((0.06, 0.3, 0.06), (x, 0.15, z), sides=16) for z in (-0.28, 0.28)]
    return depth_scan(joined(parts), Camera(azimuth=0.9, elevation=0.45, pixel=0.01)).astype(np.float64)


def _tilt(rng: np.random.Generator) -> float:
    return min(rng.exponential(0.07), 0.4)


def _waves(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A smooth random value of unit variance at each of (N, 3) points."""
    frequencies = rng.normal(size=(3, 8)) * rng.uniform(5, 45, 8)
    return np.sin(points @ frequencies + rng.uniform(0, 2 * np.pi, 8)).sum(axis=1) / 2


def _with_holes(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Cut up to four round holes around the first of (N, 3) points."""
    for centre in points[: rng.choice([0, 1, 2, 3, 3, 3, 4, 4])]:
        points = points[np.linalg.norm(points - centre, axis=1) > rng.uniform(0.07, 0.18)]
    return points


def _random_camera(rng: np.random.Generator, varied: bool) -> Camera:
    azimuth = rng.uniform(0, 2 * np.pi)
    if not varied:
        return Camera(azimuth, np.radians(rng.uniform(0, 50)))
    elevation = rng.uniform(-25, 75) if rng.random() < 0.2 else rng.uniform(0, 50)
    return Camera(azimuth, np.radians(elevation), rng.uniform(1.5, 3.5), rng.uniform(0.009, 0.015))


def _rotation(axis: np.ndarray, angle: float) -> np.ndarray:
    """Rodrigues' formula."""
    x, y, z = axis / np.linalg.norm(axis)
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.eye(3) + np.sin(angle) * cross + (1 - np.cos(angle)) * cross @ cross
