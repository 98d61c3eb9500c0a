"""The kernels against the reference, in Triton's interpreter. Run by `test_triton_backend.py`."""

import pytest
import torch

from sumi_refiner import ops
from sumi_refiner.ops import triton_backend
from sumi_refiner.ops.clouds import Batch
from tests.ops.cases import KINDS, check_chamfer, check_knn, check_sampling, clouds

# The interpreter computes with numpy, which warns about the masked lanes' infinities.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["every pair", "tiled"])
def strategy(request, monkeypatch):
    if request.param == "tiled":
        monkeypatch.setattr(triton_backend, "PAIRS_WORTH_SORTING", 0)
        monkeypatch.setattr(triton_backend, "KEYS_A_PROGRAM", 64)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("query_size", "k"), [(35, 1), (4, 3)])
def test_knn(strategy, kind, query_size, k):
    check_knn("triton", "cpu", kind, query_size, 70, k)


def test_chamfer(strategy):
    check_chamfer("triton", "cpu", "ragged", 20, 40)


def test_tiles_of_several_steps(monkeypatch):
    monkeypatch.setattr(triton_backend, "PAIRS_WORTH_SORTING", 0)
    monkeypatch.setattr(triton_backend, "MOST_TILES", 4)
    check_knn("triton", "cpu", "far", 9, 200, 2)


@pytest.mark.parametrize("boxed_at_once", [16, 128])
def test_a_tiles_box_is_the_least_that_holds_its_usable_points(monkeypatch, boxed_at_once):
    monkeypatch.setattr(triton_backend, "MOST_TILES", 2)
    monkeypatch.setattr(triton_backend, "BOXED_AT_ONCE", boxed_at_once)
    points = clouds("non-finite", 1, 120)[1]
    tiled = triton_backend._tiled(Batch(points, None))
    for cloud, order, boxes in zip(points, tiled.order, tiled.boxes, strict=True):
        for tile, box in zip(cloud[order].split(64), boxes, strict=True):
            assert torch.equal(box, torch.stack(tile[tile.isfinite().all(1)].aminmax(dim=0), 1))


def test_more_neighbours_than_the_kernel_holds():
    check_knn("triton", "cpu", "scattered", 5, 80, triton_backend.MOST_NEIGHBOURS + 1)


def test_empty_cloud(strategy):
    points, lengths = torch.rand(1, 4, 3), torch.tensor([0])
    assert not ops.knn_indices(points, points, 2, point_lengths=lengths, backend="triton").any()
    assert not ops.knn_indices(points, points, 2, query_lengths=lengths, backend="triton").any()
    assert not ops.farthest_points(points, 3, lengths=lengths, backend="triton").any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("resident_bytes", [128, triton_backend.RESIDENT_BYTES])
def test_sampling(monkeypatch, kind, resident_bytes):
    monkeypatch.setattr(triton_backend, "RESIDENT_BYTES", resident_bytes)
    check_sampling("triton", "cpu", kind, 50, 8)
