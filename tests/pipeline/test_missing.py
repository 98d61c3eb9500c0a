"""What becomes of landed points, with a plane in place of a network."""

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

from sumi_refiner.io import Cloud
from sumi_refiner.pipeline import prepare
from sumi_refiner.pipeline.missing import Landing, missing_surface

HOLE = 0.15


def square(count, seed, height=0.0):
    return np.c_[np.random.default_rng(seed).uniform(-0.5, 0.5, (count, 2)), np.full(count, height)]


def added(scan, landed, chances=0.95, count=None, sample=False, closing=False, **options):
    """The generated points and their confidence, in the frame of `scan` and `landed`."""
    prepared = prepare(Cloud(scan), **options)
    chances = np.broadcast_to(np.reshape(chances, (-1, 1)), (len(landed), 2))
    points, chances = (torch.tensor(x, dtype=torch.float32) for x in (prepared.enter(landed), chances))
    landing = Landing(points, chances, torch.full((len(landed),), closing))
    missing = missing_surface(prepared, landing, count=count, sample=sample)
    return prepared.restore(missing.points.numpy()), missing.confidence.numpy()


def with_hole(count):
    scan = square(count, 0)
    return scan[np.hypot(*scan.T[:2]) > HOLE]


@pytest.mark.parametrize("density", [20_000, 60_000, 200_000])
def test_a_hole_is_filled_evenly_at_the_scans_density_and_up_to_its_rim(density):
    scan, spacing = with_hole(density), density**-0.5
    points, _ = added(scan, square(5000, 1))
    assert len(points) == pytest.approx(density * np.pi * HOLE**2, rel=0.25)
    assert np.abs(points[:, 2]).max() < 1e-4
    assert (np.hypot(*points.T[:2]) < HOLE + 0.01).mean() > 0.97
    assert KDTree(points).query(points, 2)[0][:, 1].min() > 0.6 * spacing
    probes = square(20_000, 2)
    probes = probes[np.hypot(*probes.T[:2]) < HOLE]
    assert np.quantile(KDTree(np.r_[scan, points]).query(probes)[0], 0.99) < 1.6 * spacing


@pytest.mark.parametrize("count", [2048, 30_000])
@pytest.mark.parametrize("height", [0, 0.02])
def test_a_whole_scan_gets_next_to_nothing_though_points_hover_over_it(count, height):
    assert len(added(square(count, 0), 0.98 * square(5000, 1, height))[0]) < 0.03 * count


@pytest.mark.parametrize(
    ("chance", "closing", "sample", "is_kept"),
    [
        (0.7, False, False, False),
        (0.7, True, False, True),
        (0.2, True, False, False),
        (0.2, True, True, True),
    ],
)
def test_doubtful_surface_is_kept_only_to_close_a_shape(chance, closing, sample, is_kept):
    scan, landed = square(5000, 0), square(5000, 1, 0.3)
    chances = np.where(landed[:, 0] > 0, 0.95, chance)
    points, confidence = added(scan, landed, chances, sample=sample, closing=closing)
    assert points[:, 0].min() == pytest.approx(-0.5 if is_kept else 0, abs=0.03)
    assert np.allclose(confidence[points[:, 0] > 0.1], 0.95)
    assert np.allclose(confidence[points[:, 0] < -0.1], chance)


@pytest.mark.parametrize("count", [1, 300, 11_000, 40_000])
def test_a_count_is_exact_and_the_surest_come_first(count):
    landed = square(5000, 1, 0.3)
    points, confidence = added(square(5000, 0), landed, 0.95 + 0.09 * landed[:, 0], count=count)
    assert len(np.unique(points, axis=0)) == len(points) == count
    assert (np.diff(confidence) <= 0).all() and np.abs(points[:, 2] - 0.3).max() < 1e-3
    assert points[:, 0].min() > 0 if count <= 300 else points[:, 0].min() < -0.45


def test_a_count_is_met_when_nothing_is_missing():
    points, _ = added(square(30_000, 0), square(2000, 1), count=5000)
    assert len(np.unique(points, axis=0)) == 5000 and np.abs(points[:, 2]).max() < 1e-4


@pytest.mark.parametrize("distance", [2, 1e6])
@pytest.mark.parametrize("side", [1, -1])
def test_nothing_is_generated_between_the_sensor_and_the_scan(side, distance):
    landed = 0.7 * np.r_[square(3000, 1, 0.3), square(3000, 2, -0.3)]
    points, _ = added(square(20_000, 0), landed, sensor=(0, 0, side * distance))
    assert (side * points[:, 2] < 0).mean() > 0.995 and len(points) > 3000


def test_the_origin_is_the_sensor_only_if_the_model_agrees():
    scan, few, many = square(20_000, 0, 3), square(150, 1) / 6, 0.7 * square(4000, 2)
    in_front, behind = np.array([0, 0, 2.8]), np.array([0, 0, 3.2])
    assert added(scan, np.r_[few + in_front, many + behind])[0][:, 2].min() > 3
    # Here the scanner stood on the far side, and the origin is just a place.
    assert (added(scan, np.r_[few + behind, many + in_front])[0][:, 2] < 3).mean() > 0.9
