import pytest
import torch

from sumi_refiner.geometry.mirrors import CLAIMED_POINTS, claimed_cells, mirror, mirror_to_fit, nearest_planes
from sumi_refiner.geometry.surface import measure_surface
from tests.networks import box_corner, random_cloud, turned

AXES, CENTRE = turned(1, 0.4), torch.tensor([[[0.1, 0, 0.2]]])
SIGNS = torch.tensor([[1, 1, 1], [-1, 1, 1], [1, 1, -1], [-1, 1, -1]])


def image_of(points, signs):
    return (((points - CENTRE) @ AXES * signs) @ AXES.T + CENTRE)[0]


def test_the_nearest_mirrored_point_matches_a_search_of_the_mirrored_scan():
    surface, queries = measure_surface(box_corner(300)), random_cloud(30, 1, 1)
    planes = nearest_planes(queries, mirror(surface, AXES[None], CENTRE))
    for view, signs in enumerate(SIGNS):
        image, normals = image_of(surface.points, signs), ((surface.normals @ AXES * signs) @ AXES.T)[0]
        nearest = (queries[0, :, None] - image).norm(dim=2).argmin(dim=1)
        torch.testing.assert_close(planes.to_point[0, view].T, image[nearest] - queries[0])
        torch.testing.assert_close(planes.normals[0, view].T, normals[nearest])


@pytest.mark.parametrize("scan_points", [1, 60, 900])
def test_cells_match_a_loop_over_their_points(scan_points):
    surface, points = measure_surface(8 * box_corner(scan_points)), 8 * random_cloud(20, 1, 1)
    cells = claimed_cells(points, mirror(surface, AXES[None], CENTRE))
    for view, signs in enumerate(SIGNS):
        image = image_of(surface.points[:, : min(scan_points, CLAIMED_POINTS)], signs)
        owners = (image[:, None] - points[0]).norm(dim=2).argmin(dim=1)
        for row, point in enumerate(points[0]):
            offsets = image[owners == row] - point
            shrink = 2 / (4 + offsets.square().sum(dim=1, keepdim=True)).sqrt()
            means = torch.cat([offsets * shrink, 1 - shrink], dim=1).sum(dim=0) / (len(offsets) + 0.5)
            load, pull, remoteness = (field[0, view, :, row] for field in cells)
            assert load.item() == pytest.approx(len(offsets) * 20 / len(image))
            torch.testing.assert_close(torch.cat([pull, remoteness]), means, atol=1e-4, rtol=0)


def test_the_fullest_possible_cell_does_not_overflow():
    surface = measure_surface(box_corner(900))
    cells = claimed_cells(torch.tensor([[[-1e4, 0, 0]]]), mirror(surface, AXES[None], CENTRE))
    assert cells.pull[0, :, 0, 0].tolist() == pytest.approx([2] * 4, abs=0.01)


def test_the_mirrors_of_a_half_seen_box_lie_at_the_middle_of_the_predicted_one():
    box = 10 * box_corner(3000)
    whole = torch.cat([box, -box], dim=1)
    mirrored = mirror_to_fit(measure_surface(box[:, box[0, :, 0] > 0]), 1.03 * whole)
    # The prediction overshoots by 0.15 at the unseen end, and the scan overrules it at the other three.
    assert mirrored.centre[0, 0, ::2].tolist() == pytest.approx([-0.075, 0], abs=0.02)
