import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from sumi_refiner.data.augment import block, revolved
from sumi_refiner.geometry.grid import Grid, dilated, interpolated
from sumi_refiner.geometry.shape import surface_points
from sumi_refiner.geometry.starts import starts
from tests.networks import random_cloud

SIDE = 32
GRID = Grid(torch.tensor([[[0.1, 0, -0.05]]]), torch.tensor([[[0.04, 0.035, 0.03]]]), SIDE)
MIDDLES = (torch.cartesian_prod(*[torch.arange(SIDE)] * 3) + 0.5 - SIDE / 2) * GRID.cell[0] + GRID.centre[0]


def solid(shape, keep=lambda points: slice(None)):
    points = torch.from_numpy(surface_points(shape, 16384, np.random.default_rng(0)))
    return GRID.solid(points[keep(points)][None]).flatten()


def test_cells_count_what_a_histogram_counts():
    points = 1.5 * random_cloud(3000, batch=1) - 0.75
    half = (SIDE / 2 * GRID.cell).flatten()
    edges = torch.stack([GRID.centre.flatten() - half, GRID.centre.flatten() + half], dim=1)
    expected = torch.histogramdd(points[0], [SIDE] * 3, range=edges.flatten().tolist())[0]
    assert 0 < expected.sum() < 3000
    assert_close(GRID.sums(*GRID.locate(points))[0, ..., 0], expected)


def test_interpolation_is_that_of_grid_sample():
    volume = torch.randn(2, 6, 6, 6, 5, generator=torch.Generator().manual_seed(0))
    places = 8 * random_cloud(200) - 1
    expected = functional.grid_sample(
        volume.movedim(4, 1),
        places.flip(2)[:, None, None] / 3 - 1,
        padding_mode="border",
        align_corners=False,
    )
    assert_close(interpolated(volume, places), expected[:, :, 0, 0].mT, atol=0.01, rtol=0)


def test_dilating_is_a_maximum_over_each_cube():
    volume = torch.randn(2, 6, 6, 6, generator=torch.Generator().manual_seed(0))
    assert torch.equal(dilated(volume), functional.max_pool3d(volume, 3, 1, 1))


@pytest.mark.parametrize("has_underside", [True, False])
def test_a_box_is_solid_with_or_without_an_underside(has_underside):
    found = solid(block((0.9, 0.7, 0.5), (0, 0, 0)), lambda points: (points[:, 1] > -0.349) | has_underside)
    outside = (MIDDLES.abs() - torch.tensor([0.45, 0.35, 0.25])).amax(dim=1)
    assert found[outside < -0.01].float().mean() > 0.99 and not found[outside > 0.005].any()


def test_a_cups_hollow_is_not_solid_but_its_foot_is():
    radii, heights = np.array([0, 0.4, 0.4, 0.36, 0.36, 0]), np.array([-0.4, -0.4, 0.4, 0.4, -0.2, -0.2])
    found, inner = solid(revolved(radii, heights, 32)), MIDDLES[:, ::2].norm(dim=1) < 0.28
    assert not found[inner & (MIDDLES[:, 1] > -0.19)].any()
    assert found[inner & ((MIDDLES[:, 1] + 0.3).abs() < 0.08)].float().mean() > 0.95


def started(missing, solid, swelling=0.0, scanned=None):
    logits = torch.stack([missing, solid], dim=1).view(1, SIDE, SIDE, SIDE, 2)
    scanned = torch.zeros(SIDE**3) if scanned is None else scanned.float()
    points, places, closing, _ = starts(
        GRID, logits, torch.tensor([swelling]), scanned.view(1, SIDE, SIDE, SIDE), 4000
    )
    assert_close(GRID.enter(points), places, atol=1e-4, rtol=0)
    return points[0], closing[0]


@pytest.mark.parametrize(("swelling", "radius"), [(0, 0.3), (2, 0.4)])
def test_points_start_on_the_solids_boundary_except_where_the_scan_closes_it(swelling, radius):
    nothing, distances = torch.full((SIDE**3,), -20.0), MIDDLES.norm(dim=1)
    points, closing = started(nothing, 20 * (0.3 - distances), swelling, scanned=MIDDLES[:, 0] < 0)
    assert closing.all() and (points.norm(dim=1) - radius).abs().max() < 0.004
    assert 0 < points[:, 0].min() < 0.06 and abs(points[:, 1].mean()) < 0.01


def test_points_start_evenly_in_the_likely_cells():
    likely = (MIDDLES[:, 1] > 0) & (MIDDLES[:, 1] < 0.035)
    points, closing = started(torch.where(likely, 5 * MIDDLES[:, 0].abs(), -20), torch.full((SIDE**3,), -9.0))
    counts = GRID.sums(*GRID.locate(points[None]))[..., 0].flatten()
    assert not closing.any() and not counts[~likely].any() and set(counts[likely].tolist()) == {3, 4}
