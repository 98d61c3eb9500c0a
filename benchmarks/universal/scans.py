"""The inputs that the small hosts complete: depth scans, crops, and either with hints of the hidden part."""

from collections.abc import Sequence

import numpy as np
import torch

from sumi_refiner import ops
from sumi_refiner.data.augment import varied_shape
from sumi_refiner.data.scanner import Camera, depth_scan
from sumi_refiner.geometry.shape import Shape, surface_points, unit_shape

HOST_INPUT_POINTS = 1024


def as_batch(points: np.ndarray) -> torch.Tensor:
    return torch.as_tensor(np.ascontiguousarray(points), dtype=torch.float32)[None]


def farthest(points: np.ndarray, count: int) -> np.ndarray:
    """The rows of an even sample of (N, 3) points."""
    return ops.farthest_points(as_batch(points), count)[0].numpy()


def distances(queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    return ops.nearest(as_batch(queries), as_batch(points))[0][0].numpy()


def wave(points: np.ndarray, rng: np.random.Generator, frequency: float) -> np.ndarray:
    """A smooth random (N, 3) field of about unit size."""
    phases = points @ (rng.normal(size=(3, 8)) * frequency) + rng.uniform(0, 2 * np.pi, 8)
    return np.sin(phases.astype(np.float32)) @ rng.normal(size=(8, 3)).astype(np.float32) / 2


def training_shape(shapes: Sequence[Shape], index: int, rng: np.random.Generator) -> Shape:
    """A relative of `shapes[index]`. Half are made slender, as the meshes are stouter than most objects."""
    shape = varied_shape(shapes, index, rng)
    if rng.random() < 0.5:
        factors = np.ones(3)
        factors[rng.integers(3)] = rng.uniform(1, 2.5)
        shape = unit_shape(shape.vertices * factors, shape.triangles)
    return shape


def one_view(shape: Shape, rng: np.random.Generator, pixel: float = 0.012) -> np.ndarray:
    """A depth scan from any side, above or below, in random row order."""
    camera = Camera(rng.uniform(0, 2 * np.pi), np.arcsin(rng.uniform(-0.6, 0.95)), pixel=pixel)
    scan = depth_scan(shape, camera)
    return rng.permutation(scan) if len(scan) >= 100 else surface_points(shape, 100, rng)


def crop(truth: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """ShapeNet-55's input: the truth less the quarter to three quarters nearest to a viewpoint, thinned."""
    eye = rng.normal(size=3)
    away = np.linalg.norm(truth - eye / np.linalg.norm(eye), axis=1)
    kept = truth[away > np.quantile(away, rng.uniform(0.25, 0.75))]
    return kept[farthest(kept, min(2048, len(kept)))]


def host_input(scan: np.ndarray, truth: np.ndarray, rng: np.random.Generator, hinted: bool) -> np.ndarray:
    """The (1024, 3) points that a host sees.

    A host trained for minutes cannot guess hidden parts as a published one does. So a `hinted` input also
    has a few points of them, slightly out of place, and the host then errs as a strong one would.
    """
    if hinted:
        hints = truth[rng.choice(len(truth), int(rng.uniform(200, 900)), replace=False)]
        hidden = np.clip(distances(hints, scan) / 0.1, 0, 1)[:, None]
        hints = hints + hidden * wave(hints, rng, rng.uniform(2, 10)) * 0.02 * rng.random() ** 2
        scan = np.concatenate([scan[: HOST_INPUT_POINTS // 2], hints[hidden[:, 0] > 0.15]])
    return np.resize(rng.permutation(scan), (HOST_INPUT_POINTS, 3)).astype(np.float32)
