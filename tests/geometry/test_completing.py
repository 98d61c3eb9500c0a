import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from torch.nn import functional
from torch.testing import assert_close

from sumi_refiner.data.augment import block, joined
from sumi_refiner.data.scanner import Camera, depth_scan
from sumi_refiner.data.simulate import demo_scan
from sumi_refiner.geometry.box import Box
from sumi_refiner.geometry.filling import spread_out
from sumi_refiner.geometry.patches import shuffled_scan, spacing_and_reach
from sumi_refiner.geometry.scenes import looks_like_a_scene
from sumi_refiner.geometry.shape import surface_points
from sumi_refiner.geometry.sight import outward_normals
from sumi_refiner.geometry.square_axes import KEPT, candidate_axes, seen_along
from sumi_refiner.geometry.surface import measure_surface
from sumi_refiner.nn.up_finder import sample_of
from tests.networks import box_corner, random_cloud

TURN = torch.tensor(Rotation.from_rotvec([0.7, -0.4, 1.1]).as_matrix(), dtype=torch.float32)


@pytest.mark.parametrize("seed", range(3))
def test_spreading_out_keeps_what_a_plain_loop_keeps(seed):
    points = random_cloud(600, seed, batch=1)[0]
    radii, kept = 0.1 + 0.1 * points[:, 0], []
    for row, distances in enumerate(torch.cdist(points.double(), points.double())):
        if (distances[kept] >= radii[row]).all():
            kept.append(row)
    assert spread_out(points, radii).tolist() == kept


def test_a_grid_leaves_narrower_gaps_than_random_points_of_its_spacing():
    steps = torch.arange(100.0) / 100
    grid = torch.cartesian_prod(steps, steps, torch.ones(1))[np.random.default_rng(0).permutation(10_000)]
    scattered = random_cloud(10_000, batch=1)[0] * torch.tensor([1, 1, 0])
    spacing, reach = spacing_and_reach(torch.stack([grid, scattered]))
    assert_close(spacing[:, 0], torch.tensor([0.01, 0.01]), atol=1e-3, rtol=0)
    assert_close(reach[:, 0], torch.tensor([0.0071, 0.014]), atol=1.2e-3, rtol=0)


def test_shuffling_leaves_out_padding_and_keeps_every_point():
    scan = box_corner(300)
    points, lengths = shuffled_scan(functional.pad(scan, (0, 0, 50, 50)))
    assert lengths.tolist() == [300] and points.abs().sum(dim=2).min() > 0
    assert_close(points[0, :300].unique(dim=0), scan[0].unique(dim=0))


def test_normals_face_outwards_on_a_ring_whose_inner_side_faces_its_centre():
    around, across = 2 * torch.pi * random_cloud(8000, batch=1)[0, :, :2].T
    centres = torch.stack([around.cos(), around.sin(), 0 * around], dim=1)
    true = centres * across.cos()[:, None] + across.sin()[:, None] * torch.tensor([0, 0, 1])
    assert ((outward_normals(0.4 * centres + 0.1 * true) * true).sum(dim=1) > 0.9).float().mean() > 0.99


def test_the_axes_of_a_turned_box_are_among_the_candidates():
    axes = candidate_axes(sample_of(measure_surface(box_corner() @ TURN)))[0, :KEPT]
    assert (axes @ TURN.T).abs().amax(dim=0).min() > np.cos(np.radians(1))


def test_a_scan_looks_the_same_along_an_axis_that_turns_with_it():
    sample, axes = (
        sample_of(measure_surface(box_corner())),
        functional.normalize(random_cloud(5, batch=1), dim=2),
    )
    turned = sample._replace(points=sample.points @ TURN, normals=sample.normals @ TURN)
    assert_close(seen_along(turned, axes @ TURN), seen_along(sample, axes), atol=2e-2, rtol=0)


def view_of(*parts):
    return depth_scan(joined([block(*part) for part in parts]), Camera(0.5, 0.6))


@pytest.mark.parametrize(
    ("scan", "is_scene"),
    [
        (view_of([(1, 0.01, 0.8), (0, 0, 0)], [(0.2, 0.3, 0.15), (0.1, 0.15, 0)]), True),
        (view_of([(0.3, 0.3, 0.3), (-0.5, 0, 0)], [(0.2, 0.4, 0.2), (0.5, 0, 0)]), True),
        (
            view_of(
                [(1, 0.03, 0.8), (0, 0.7, 0)], [(0.1, 0.7, 0.1), (0, 0.35, 0)], [(0.4, 0.03, 0.4), (0, 0, 0)]
            ),
            False,
        ),
        (view_of([(1, 0.5, 0.8), (0, 0, 0)]), False),
        (demo_scan(), False),
        (surface_points(block((1, 1, 1), (0, 0, 0)), 2500, np.random.default_rng(0)), False),
    ],
    ids=["a box on a floor", "two boxes", "a table on one leg", "a box", "a chair", "a whole cube"],
)
def test_a_scene_is_told_from_an_object(scan, is_scene):
    assert looks_like_a_scene(torch.tensor(Box.around(scan).enter(scan)).float() @ TURN) == is_scene
