"""Imitations of strong networks' mistakes, which hosts trained for minutes are too weak to show."""

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.universal.scans import as_batch, distances, farthest, wave
from sumi_refiner import ops


def unseen_share(points: np.ndarray, scan: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(N,) from 0 on the scan to 1 far from it."""
    return np.clip((distances(points, scan) - 0.008) / rng.uniform(0.02, 0.25), 0, 1)


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _drawn(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` rows, without repeats, that favour the larger `weights`."""
    return np.argpartition(rng.exponential(size=len(weights)) / weights, count - 1)[:count]


def imitation(surface: np.ndarray, scan: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """A prediction of `count` points, made from three times as many points of the true `surface`.

    A network trained on Chamfer distance hedges: where it is unsure, its points are few, scattered, and
    centred on a guess that is itself off by about as much.
    """
    chance, level = rng.random, _log_uniform(rng, 0.002, 0.035)
    probes = surface[rng.choice(len(surface), 1500)]
    patchy = np.exp(wave(probes, rng, rng.uniform(2, 8))[:, 0] * rng.uniform(0, 1))
    doubt = (unseen_share(probes, scan, rng) ** rng.uniform(0.7, 2) + 0.15 * chance() ** 2) * patchy
    if chance() < 0.4:  # A far part that is wholly hidden, such as a wing, is little more than a guess.
        doubt = doubt * (1 + np.clip(distances(probes, scan) / 0.08 - 1, 0, 3) * chance())
    density = np.exp(wave(probes, rng, rng.uniform(4, 25))[:, 0] * 0.7 * chance())
    density = density / (1 + doubt * level / _log_uniform(rng, 0.002, 0.03)) ** rng.uniform(0.7, 1.6)
    if chance() < 0.3:  # Thin parts are missed, or on the contrary crowded.
        reach = ops.knn(as_batch(probes), as_batch(probes), 12)[0][0, :, -1].numpy()
        density = density * (reach / np.median(reach) + 0.01) ** rng.uniform(-4, 2)
    probe = ops.knn_indices(as_batch(surface), as_batch(probes), 1)[0, :, 0].numpy()

    if chance() < 0.5:  # Networks space their points more evenly than chance does.
        rows = _drawn(density[probe], int(count * rng.uniform(1.1, 1.8)), rng)
        rows = rows[farthest(surface[rows], count)]
    else:
        rows = _drawn(density[probe], count, rng)
    points, error = surface[rows], (level * doubt[probe[rows], None]).astype(np.float32)

    if chance() < 0.5:  # Rounded edges and shrunken tubes.
        near = ops.knn_indices(as_batch(probes), as_batch(probes), int(rng.integers(5, 16)))[0].numpy()
        inwards = (probes[near].mean(axis=1) - probes)[probe[rows]]
        points = points + inwards * np.minimum(error / 0.01 + 0.2 * chance(), 1) * chance()
    frequency = _log_uniform(rng, 2, 14)
    moved = points + error * wave(points, rng, frequency) * rng.uniform(0.3, 1.2)
    scatter = np.exp(rng.normal(size=(count, 1)) * rng.uniform(0.2, 0.8)) * rng.normal(size=(count, 3))
    moved += error * scatter * rng.uniform(0.05, 0.6)
    if chance() < 0.4:  # Each parent's children go astray together.
        moved += error * rng.normal(size=probes.shape)[probe[rows]] * 0.5 * chance()
    if chance() < 0.3:  # A second guess.
        moved += error * wave(points, rng, frequency) * (rng.random((count, 1)) < 0.3)
    if chance() < 0.5:  # Points strewn between parts.
        strewn = np.flatnonzero(rng.random(count) < _log_uniform(rng, 0.003, 0.05) * 2 * error[:, 0] / level)
        towards = points[rng.integers(count, size=len(strewn))] - points[strewn]
        moved[strewn] += towards * rng.random((len(strewn), 1)) ** 2 * rng.uniform(0.1, 0.6)
    moved += wave(points, rng, _log_uniform(rng, 1, 30)) * 0.004 * chance() ** 2
    moved += rng.normal(size=(count, 3)) * 0.002 * chance() ** 2
    if chance() < 0.08:  # The whole is off, as when a network mistakes the pose.
        moved = moved + wave(moved, rng, _log_uniform(rng, 1, 5)) * _log_uniform(rng, 0.005, 0.06)
    if chance() < 0.05:
        moved += rng.normal(size=(count, 3)) * _log_uniform(rng, 0.003, 0.04)
    if chance() < 0.1:  # Clumps.
        size = int(rng.choice([2, 4, 8]))
        moved = np.resize(np.repeat(rng.permutation(moved)[: -(-count // size)], size, axis=0), (count, 3))
        moved += rng.normal(size=(count, 3)) * _log_uniform(rng, 0.0005, 0.005)
    return moved.astype(np.float32)


def spoilt(right: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A right cloud with one plain fault. In every other way it still looks right."""
    fault, size = rng.integers(8), _log_uniform(rng, 0.015, 0.2)
    if fault < 2:  # In the wrong pose.
        turn = Rotation.from_rotvec(rng.normal(size=3) * 3 * size)
        cloud = turn.apply(right) + rng.normal(size=3) * size / 4
    elif fault == 2:
        cloud = right * np.exp(rng.normal(size=3) * 2 * size)
    elif fault == 3:
        cloud = right + wave(right, rng, _log_uniform(rng, 1, 8)) * size / 2
    elif fault == 4:
        cloud = right + rng.normal(size=right.shape) * _log_uniform(rng, 0.004, 0.02)
    elif fault == 5:
        cloud = right + rng.normal(size=right.shape) * 0.15 * (rng.random((len(right), 1)) < size / 2)
    else:  # A part is missing.
        away = np.linalg.norm(right - rng.choice(right), axis=1)
        cloud = right[away > np.quantile(away, rng.uniform(0.1, 0.4))]
    return cloud.astype(np.float32)


def strengthened(
    prediction: np.ndarray, surface: np.ndarray, scan: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A real prediction with its errors shrunk, most near the scan. It keeps the host's layout of points."""
    nearest = ops.knn_indices(as_batch(prediction), as_batch(surface), 1)[0, :, 0].numpy()
    kept = rng.uniform(0.05, 0.5) + rng.uniform(0, 0.6) * unseen_share(prediction, scan, rng)
    return surface[nearest] + (prediction - surface[nearest]) * np.minimum(kept, 1)[:, None].astype(
        np.float32
    )
