import pytest
import torch

pytest.importorskip("triton")

from benchmarks.launches import calls, launches
from sumi_refiner import ops
from sumi_refiner.geometry.surface import fit_planes


def test_what_counts_as_an_operation():
    points = torch.empty(1, 20, 3, device="meta")

    def call():
        ops.knn_indices(points, points.mT.mT + 1, 2)
        fit_planes(points.mT[:, :, None])

    assert launches(call) == {"add": 1, "search": 1, "fused": 1}


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("refine, 16,384 points", 300),
        ("the local refiner", 295),
        ("the network with an upsampler", 520),
        ("the bundled network", 600),
    ],
)
def test_the_cuda_path_takes_few_operations_and_reads_nothing_back(name, most):
    assert launches(dict(calls())[name]).total() <= most
