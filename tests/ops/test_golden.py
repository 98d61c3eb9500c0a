"""Agreement with values recorded from pytorch3d 0.7.4."""

import numpy as np
import pytest
import torch

from sumi_refiner import metrics, ops

pytestmark = pytest.mark.parametrize("backend", ["torch", "numba"])


@pytest.fixture
def golden(shared_data):
    with np.load(shared_data / "pytorch3d-golden.npz") as arrays:
        return {name: torch.from_numpy(arrays[name]) for name in arrays if name != "versions"}


def lengths(golden, case, cloud):
    return golden[f"{cloud}_lengths"] if case == "ragged" else None


@pytest.mark.parametrize(
    ("metric", "name", "case"),
    [
        (metrics.chamfer_l1, "euclid", "full"),
        (metrics.chamfer_l2, "chamfer_norm2_full", "full"),
        (metrics.chamfer_l2, "chamfer_norm2_ragged", "ragged"),
    ],
)
def test_chamfer_and_its_gradients(golden, backend, metric, name, case):
    x, y = golden["x"].requires_grad_(), golden["y"].requires_grad_()
    options = {"prediction_lengths": lengths(golden, case, "x"), "target_lengths": lengths(golden, case, "y")}
    loss = metric(x, y, backend=backend, **options).mean()
    expected = [golden[f"{name}_{part}"] for part in ("loss", "grad_x", "grad_y")]
    torch.testing.assert_close([loss, *torch.autograd.grad(loss, (x, y))], expected, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("case", ["full", "ragged"])
@pytest.mark.parametrize(("k", "queries", "points"), [(1, "x", "y"), (1, "y", "x"), (16, "x", "y")])
def test_knn(golden, backend, case, k, queries, points):
    options = {
        "query_lengths": lengths(golden, case, queries),
        "point_lengths": lengths(golden, case, points),
    }
    distances, indices = ops.knn(golden[queries], golden[points], k, backend=backend, **options)
    name = f"knn{k}_{queries}{points}_{case}"
    if case == "ragged":  # Where a cloud has fewer than k points, pytorch3d pads with zeros and we repeat.
        real = torch.arange(k) < options["point_lengths"][:, None, None]
        distances, indices = distances * real, indices * real
    assert torch.equal(indices, golden[f"{name}_idx"])
    torch.testing.assert_close(distances.square(), golden[f"{name}_dists"], rtol=1e-5, atol=0)


@pytest.mark.parametrize("k", [1, 4])
def test_knn_ties(golden, backend, k):
    assert torch.equal(
        ops.knn_indices(golden["ties"], golden["ties"], k, backend=backend), golden[f"knn{k}_ties_idx"]
    )


@pytest.mark.parametrize(
    ("cloud", "count", "case"),
    [("y", 32, "full"), ("y", 32, "ragged"), ("big", 512, "big"), ("ties", 32, "ties")],
)
def test_sampling(golden, backend, cloud, count, case):
    picks = ops.farthest_points(golden[cloud], count, lengths=lengths(golden, case, cloud), backend=backend)
    assert torch.equal(picks, golden[f"fps{count}_{case}_idx"].clamp(min=0))  # pytorch3d pads with -1.
