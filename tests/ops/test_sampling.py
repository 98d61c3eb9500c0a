import pytest
import torch

from sumi_refiner import ops

LINE = torch.tensor([[[x, 0.0, 0.0] for x in (0, 1, 10, 4, 6, 10)]])


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_known_order_with_ties_and_too_few_points(backend):
    assert ops.farthest_points(LINE, 7, backend=backend).tolist() == [[0, 2, 3, 4, 1, 0, 0]]


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_padding_is_never_picked(backend):
    picks = ops.farthest_points(LINE.expand(2, -1, -1), 3, lengths=torch.tensor([2, 0]), backend=backend)
    assert picks.tolist() == [[0, 1, 0], [0, 0, 0]]


def test_half_precision_is_sampled_in_float32():
    points = 1000 * torch.rand(1, 200, 3, generator=torch.Generator().manual_seed(0)).half()
    assert torch.equal(ops.farthest_points(points, 50), ops.farthest_points(points.float(), 50))


def test_count_must_be_positive():
    with pytest.raises(ValueError, match="count must be at least 1"):
        ops.farthest_points(LINE, 0)
