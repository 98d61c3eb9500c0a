from types import SimpleNamespace

import pytest
import torch

from sumi_refiner import ops


@pytest.mark.parametrize("shape", [(1, 4), (3,), (3, 4), (3, 4, 2)])
def test_gather_rows_is_indexing_in_each_cloud(shape):
    generator = torch.Generator().manual_seed(0)
    values = torch.rand(shape[0], 5, 7, generator=generator).requires_grad_()
    indices = torch.randint(7, shape, generator=generator)
    gathered = ops.gather_rows(values.mT, indices)
    expected = torch.stack([rows[picked] for rows, picked in zip(values.mT, indices, strict=True)])
    assert torch.equal(gathered, expected)
    weights = torch.rand(expected.shape, generator=generator)
    torch.testing.assert_close(*(torch.autograd.grad(rows, values, weights) for rows in (gathered, expected)))


def test_gather_rows_needs_indices_for_each_cloud():
    with pytest.raises(ValueError, match=r"\(2, 5, 3\) and \(1, 4\)"):
        ops.gather_rows(torch.rand(2, 5, 3), torch.zeros(1, 4, dtype=torch.int64))


def test_a_pointclouds_brings_its_own_lengths():
    points, lengths = torch.tensor([[[0.0, 0, 0], [1, 0, 0], [9, 0, 0]]]), torch.tensor([2])
    cloud = SimpleNamespace(points_padded=lambda: points, num_points_per_cloud=lambda: lengths)
    assert ops.farthest_points(cloud, 2).tolist() == [[0, 1]]
    with pytest.raises(ValueError, match="its own lengths"):
        ops.farthest_points(cloud, 2, lengths=lengths)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("index", [-1, 5])
def test_a_row_outside_its_cloud_is_an_error(batch, index):
    indices = torch.zeros(batch, 1, dtype=torch.int64)
    indices[0 if index > 0 else -1] = index
    with pytest.raises((IndexError, RuntimeError), match=r"(?i)out of"):
        ops.gather_rows(torch.rand(batch, 5, 3), indices)
