import torch

from sumi_refiner.geometry.surface import fill_padding, fit_planes, measure_surface
from tests.networks import random_cloud


def test_planes_match_an_eigensolver():
    flat = random_cloud(10, batch=50) * torch.tensor([1, 0.7, 0.03])
    offsets = flat @ torch.linalg.qr(random_cloud(3, 1, batch=50)).Q + 2
    centroids, normals = fit_planes(offsets.mT[..., None])
    centred = offsets - offsets.mean(dim=1, keepdim=True)
    expected = torch.linalg.eigh(centred.mT @ centred).eigenvectors[..., 0]
    torch.testing.assert_close(centroids[..., 0], offsets.mean(dim=1))
    assert (normals[..., 0] * expected).sum(dim=1).abs().min() > 0.98


def test_padding_becomes_the_first_real_point():
    padded = torch.tensor([[[0.0, 0, 0], [1, -1, 0], [2, 2, 2], [9, 9, 9]]])
    assert fill_padding(padded, torch.tensor([3])).tolist() == [
        [[1, -1, 0], [1, -1, 0], [2, 2, 2], [1, -1, 0]]
    ]


def test_a_surface_counts_distinct_points():
    cloud = random_cloud(40)
    assert measure_surface(torch.cat([cloud, cloud, 0 * cloud], dim=1)).lengths.tolist() == [40, 40]
