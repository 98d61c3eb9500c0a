import pytest
import torch

from sumi_refiner import metrics, ops
from tests.ops.cases import KINDS, check_chamfer, check_knn, check_sampling, clouds

pytest.importorskip("pytorch3d", reason="needs pytorch3d, which has to be built from source")

from pytorch3d.loss import chamfer_distance
from pytorch3d.structures import Pointclouds


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [1, 150])
def test_agrees_with_the_reference(kind, size):
    check_chamfer("pytorch3d", "cpu", kind, 40, size)
    check_sampling("pytorch3d", "cpu", kind, size, 40)
    check_knn("pytorch3d", "cpu", kind, 40, size, 1 if kind == "ties" else 5)


def test_a_cloud_with_no_usable_point():
    points = torch.full((1, 4, 3), torch.nan)
    assert not ops.knn_indices(torch.rand(1, 4, 3), points, 2, backend="pytorch3d").any()
    assert not ops.farthest_points(points, 2, backend="pytorch3d").any()


def test_pointclouds_score_as_in_pytorch3d():
    first, second, *_ = clouds("scattered", 40, 60)
    first.requires_grad_()
    prediction, target = Pointclouds([first[0], first[1, :25]]), Pointclouds([second[0, :7], second[1]])
    scores = (
        metrics.chamfer_l2(prediction, target),
        chamfer_distance(prediction, target, batch_reduction=None)[0],
    )
    torch.testing.assert_close(*scores)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sum(), first, retain_graph=True) for each in scores)
    )
    assert ops.farthest_points(target, 20)[0].max() == 6
