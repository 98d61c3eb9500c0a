"""Awkward clouds on which every back end must pick what the torch reference picks."""

import pytest
import torch

from sumi_refiner import metrics, ops

KINDS = ["scattered", "ties", "far", "outlier", "ragged", "non-finite", "float64"]


def clouds(kind, query_size, size, seed=0):
    """Return two clouds of queries, two clouds to search, and the lengths of each or None."""
    generator = torch.Generator().manual_seed(seed)
    dtype = torch.float64 if kind == "float64" else torch.float32
    queries, points = (
        torch.rand(2, rows, 3, generator=generator, dtype=dtype) for rows in (query_size, size)
    )
    query_lengths = lengths = None
    if kind == "ties":
        queries, points = (4 * queries).round() / 2, (2 * points).round()
    elif kind == "far":
        queries = 0.1 * queries + 3
    elif kind == "outlier":
        points[:, size // 2] = 1e6
    elif kind == "ragged":
        query_lengths, lengths = (
            torch.tensor([query_size // 2, query_size]),
            torch.tensor([size, min(size, 3)]),
        )
    elif kind == "non-finite":
        queries[0, 0, 1] = torch.inf
        queries[1, -1, 2] = torch.nan
        points[0, 1::3, 0] = torch.nan
        points[1, 1::5, 2] = -torch.inf
    elif kind == "float64":  # Float32 cannot tell these points apart.
        queries, points = 1 + 1e-9 * queries, 1 + 1e-9 * points
    return queries, points, query_lengths, lengths


def check_knn(backend, device, kind, query_size, size, k, seed=0):
    queries, points, query_lengths, lengths = clouds(kind, query_size, size, seed)
    options = {"query_lengths": query_lengths, "point_lengths": lengths}
    found = ops.knn_indices(queries.to(device), points.to(device), k, backend=backend, **options)
    assert torch.equal(found.cpu(), ops.knn_indices(queries, points, k, backend="torch", **options))


def check_chamfer(backend, device, kind, query_size, size):
    first, second, first_lengths, second_lengths = clouds(kind, query_size, size)
    options = {"prediction_lengths": first_lengths, "target_lengths": second_lengths}
    score = metrics.chamfer_l1(first.to(device), second.to(device), backend=backend, **options)
    expected = metrics.chamfer_l1(first, second, backend="torch", **options)
    assert score.tolist() == pytest.approx(expected.tolist(), rel=1e-5, abs=0, nan_ok=True)


def check_sampling(backend, device, kind, size, count, seed=0):
    _, points, _, lengths = clouds(kind, 1, size, seed)
    picks = ops.farthest_points(points.to(device), count, lengths=lengths, backend=backend)
    assert torch.equal(picks.cpu(), ops.farthest_points(points, count, lengths=lengths, backend="torch"))
