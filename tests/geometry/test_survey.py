import pytest
import torch

from sumi_refiner import ops
from sumi_refiner.geometry.order import curve_order
from sumi_refiner.geometry.resampling import resample
from sumi_refiner.geometry.survey import survey
from tests.networks import blurred_box, random_cloud, turned


@pytest.mark.parametrize("seed", range(3))
def test_a_boxs_mirrors_and_spacing_are_found_in_any_pose(seed):
    pose, (_, scan, truth) = turned(0, 0.7 + seed) @ turned(2, 1.9 * seed), blurred_box(seed=seed)
    found = survey(truth[None] @ pose, scan[None] @ pose, None)
    inside = found.frame.enter(scan[None] @ pose)
    images = torch.stack(
        [found.frame.leave(inside @ view[:3] + view[3])[0] @ pose.T for view in found.views[0]]
    )
    signs = (images * scan).sum(dim=1).sign()
    assert signs.sum(dim=1).tolist() == [3, 1, 1, 1, -1]
    assert len(signs.unique(dim=0)) == 5
    assert (images - signs[:, None] * scan).norm(dim=2).mean(dim=1).max() < 0.015
    even = ops.gather_rows(truth[None], ops.farthest_points(truth[None], 512))
    spacing = ops.knn(even, even, 2)[0][..., 1].min() * (512 / len(truth)) ** 0.5
    assert (found.spacing * found.frame.scale).item() == pytest.approx(spacing.item(), rel=0.1)


def test_the_curve_visits_one_octant_after_another_and_padding_last():
    points, real = random_cloud(500), torch.arange(500).expand(2, -1) % 5 > 0
    order = curve_order(points, 0.5, real)
    octants = ((points > 0) * torch.tensor([1, 2, 4])).sum(dim=2).where(real, 8).gather(1, order)
    assert torch.equal(octants, octants.sort().values)
    assert torch.equal(order.sort().values, torch.arange(500).expand(2, -1))


@pytest.mark.parametrize("seed", range(5))
def test_resampling_draws_each_candidate_as_often_as_expected_and_moves_few_rows(seed):
    generator = torch.Generator().manual_seed(seed)
    free, expected = (
        torch.rand(1, 40, generator=generator) < 0.8,
        torch.rand(1, 100, generator=generator) ** 6,
    )
    expected[:, :40] *= free
    expected *= free.sum() / expected.sum()
    (source,), (first,) = resample(expected, free)

    copies, rows = source[free[0]].bincount(minlength=100), torch.arange(40)
    assert (copies - expected[0]).abs().max() < 1
    assert torch.equal(source == rows, ~free[0] | (copies[:40] > 0))
    assert sorted(source[first].tolist()) == source.unique().tolist()
