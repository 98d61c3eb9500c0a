"""The refiner's training samples: hosts' predictions, imitations of stronger ones, and right clouds."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.universal.mistakes import imitation, strengthened
from benchmarks.universal.scans import as_batch, crop, farthest, one_view, training_shape, wave
from sumi_refiner import ops
from sumi_refiner.data.augment import block, joined
from sumi_refiner.geometry.shape import Shape, surface_points, unit_shape

Sample = tuple[np.ndarray, np.ndarray, np.ndarray]
# Small clouds are cheap, so they come more often.
COUNTS = {1024: 0.03, 2048: 0.17, 4096: 0.3, 8192: 0.27, 16384: 0.22, 49152: 0.01}


def random_count(rng: np.random.Generator) -> int:
    return int(rng.choice(list(COUNTS), p=list(COUNTS.values())))


def from_host(file: Path, rng: np.random.Generator, as_saved: bool = False) -> Sample:
    """The (scan, truth, prediction) of a file that `collect` wrote: thinned, stretched and mended."""
    with np.load(file) as saved:
        scan, prediction, cropped = saved["scan"], saved["prediction"], bool(saved["cropped"])
        shape = Shape(saved["vertices"], saved["triangles"])
    if not as_saved:
        count = random_count(rng)
        if count < len(prediction):
            evenly = rng.random() < 0.3
            prediction = (
                prediction[farthest(prediction, count)] if evenly else rng.permutation(prediction)[:count]
            )
        if rng.random() < 0.4:
            prediction = strengthened(prediction, surface_points(shape, 32768, rng), scan, rng)
        factors = np.exp(rng.uniform(-0.25, 0.25, 3) * rng.integers(2)).astype(np.float32)
        scan, prediction, shape = (
            scan * factors,
            prediction * factors,
            shape._replace(vertices=shape.vertices * factors),
        )
    return _finished(shape, scan, prediction, cropped, rng)


def imitated(shapes: Sequence[Shape], rng: np.random.Generator, right: bool) -> Sample:
    """A new scan, its truth, and an imitated prediction or, if `right`, another sampling of the truth."""
    shape, count = _with_insides(shapes, rng), random_count(rng)
    shape, scan, cropped = _scanned(shape, rng)
    surface = rng.permutation(surface_points(shape, 3 * count, rng))
    if right:
        prediction = surface[farthest(surface, count)] if rng.random() < 0.5 else surface[:count]
    else:
        prediction = imitation(surface, scan, count, rng)
    return _finished(shape, scan, prediction, cropped, rng)


def already_right(shapes: Sequence[Shape], rng: np.random.Generator) -> Sample:
    """A new scan, and a random or even sampling of its shape that is both the truth and the prediction."""
    shape, scan, cropped = _scanned(_with_insides(shapes, rng), rng)
    count = round(1000 * 100 ** rng.random() ** 1.6)
    surplus = 1 if rng.random() < 0.25 else 2 ** rng.uniform(0, 4)
    surface = rng.permutation(surface_points(shape, min(int(surplus * count), 2**17), rng))
    cloud = surface[farthest(surface, count)] if surplus > 1 and rng.random() < 0.5 else surface[:count]
    if rng.random() < 0.25:  # Files round their coordinates.
        step = 10 ** rng.uniform(-4, -3)
        cloud = np.round(cloud / step) * step
    if cropped and rng.random() < 0.7:
        whole = cloud if rng.random() < 0.6 else surface
        heights = whole @ rng.normal(size=3)
        scan = crop(whole, rng) if rng.random() < 0.6 else whole[heights > np.median(heights)]
    elif rng.random() < 0.4:  # A sensor is noisy, and not quite where it is thought to be.
        scan = scan + rng.normal(size=scan.shape) * 0.008 * rng.random() ** 2
        scan = scan + rng.normal(size=3) * 0.002 * rng.random() ** 2
    return scan.astype(np.float32), cloud.astype(np.float32), cloud.astype(np.float32)


def _scanned(shape: Shape, rng: np.random.Generator) -> tuple[Shape, np.ndarray, bool]:
    """The shape, now and then bent; a scan of it; and whether that is a crop."""
    if rng.random() < 0.12:  # No longer symmetric.
        shape = unit_shape(
            shape.vertices + wave(shape.vertices, rng, 3) * rng.uniform(0.01, 0.06), shape.triangles
        )
    cropped = rng.random() < 0.2
    if cropped:
        scan = crop(surface_points(shape, 8192, rng), rng)
    else:
        views = [one_view(shape, rng, rng.uniform(0.008, 0.02)) for _ in range(1 + 2 * (rng.random() < 0.05))]
        scan = rng.permutation(np.concatenate(views))[
            : 2048 if rng.random() < 0.8 else int(40 * 40 ** rng.random())
        ]
    return shape, scan, cropped


def _with_insides(shapes: Sequence[Shape], rng: np.random.Generator) -> Shape:
    """The meshes have only an outside, but the truths of the benchmarks include inner walls and parts."""
    pair = [training_shape(shapes, int(rng.integers(len(shapes))), rng) for _ in range(2)]
    # The smaller surface has the thinner parts, which the meshes are short of.
    shape, kind = min(pair, key=_area), rng.random()
    extent = np.ptp(shape.vertices, axis=0)
    if kind < 0.1:
        inner = np.maximum(1 - rng.uniform(0.01, 0.08) / np.maximum(extent, 0.01), 0.3)
        return joined([shape, shape._replace(vertices=shape.vertices * inner)])
    if kind < 0.2:
        size = extent * rng.uniform(0.2, 0.9, 3)
        size[rng.integers(3)] *= rng.uniform(0.05, 1)
        return joined(
            [shape, block(size, (0, rng.uniform(-0.2, 0.2) * extent[1], 0), int(rng.choice([4, 16])))]
        )
    return shape


def _area(shape: Shape) -> float:
    first, second, third = np.moveaxis(shape.vertices[shape.triangles], 1, 0)
    return np.linalg.norm(np.cross(second - first, third - first), axis=1).sum()


def _finished(
    shape: Shape, scan: np.ndarray, prediction: np.ndarray, cropped: bool, rng: np.random.Generator
) -> Sample:
    count = max(len(prediction), int(rng.choice([2048, 4096, 4096, 8192])))
    truth = surface_points(shape, count, rng)
    if cropped and rng.random() < 0.7:  # As on ShapeNet-55, where the scan is part of the truth.
        scan = scan[: int(count * rng.choice([0.25, 0.25, 0.5]))]
        # The truth is no denser where the scan is, so the scan's points take the places of its own.
        taken = ops.knn_indices(as_batch(scan), as_batch(truth), 1).flatten().numpy()
        truth = np.concatenate([scan, np.delete(truth, taken, axis=0)])
    elif rng.random() < 0.03:
        strays = rng.choice(scan, len(scan) // 100 + 1)
        scan = np.concatenate([scan, strays + rng.normal(size=strays.shape) * 0.05])
    elif rng.random() < 0.15:
        scan = scan + rng.normal(size=scan.shape) * 0.006 * rng.random() ** 2
    if rng.random() < (0.25 if cropped else 0.05) and len(prediction) >= 2 * len(
        scan
    ):  # Some hosts append their input.
        prediction = np.concatenate([rng.permutation(prediction)[len(scan) :], scan])
    return tuple(np.ascontiguousarray(cloud, np.float32) for cloud in (scan, truth, prediction))  # type: ignore[return-value]
