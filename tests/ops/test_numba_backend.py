import sys
from concurrent.futures import ThreadPoolExecutor

import numba.core.caching
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import KDTree
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from sumi_refiner import metrics, ops
from sumi_refiner.ops.numba_backend import sharing
from sumi_refiner.ops.numba_backend.compiling import kernel
from sumi_refiner.ops.numba_backend.curve import curve_order
from sumi_refiner.ops.searches import Search, knn_together
from tests.ops.cases import KINDS, check_chamfer, check_knn, check_sampling, clouds


@pytest.fixture
def four_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(sharing, "POINTS_PER_THREAD", 1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [1, 16, 17, 256, 257, 4097])  # Around each new level of the tree.
def test_agrees_with_the_reference(kind, size):
    check_chamfer("numba", "cpu", kind, 40, size)
    check_knn("numba", "cpu", kind, 20, size, 35)
    check_sampling("numba", "cpu", kind, size, 40)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(KINDS), st.integers(1, 70), st.integers(1, 600), st.integers(1, 20), st.integers(0, 999)
)
def test_agrees_with_the_reference_at_any_size(kind, query_size, size, k, seed):
    check_knn("numba", "cpu", kind, query_size, size, k, seed)
    check_sampling("numba", "cpu", kind, size, query_size, seed)


@pytest.mark.parametrize("kind", ["scattered", "ties", "float64"])
def test_every_length_of_list_agrees_with_the_reference(kind):
    queries, points, *_ = clouds(kind, 40, 300)
    expected = ops.knn_indices(queries, points, 41, backend="torch")
    for k in range(1, 42):
        assert torch.equal(ops.knn_indices(queries, points, k), expected[:, :, :k])


@pytest.mark.parametrize("lengths", [None, torch.tensor([300, 40])])
@pytest.mark.parametrize("kind", ["scattered", "non-finite"])
def test_a_cloud_searched_for_itself(kind, lengths):
    points = clouds(kind, 1, 300)[1]
    found, expected = (
        ops.knn_indices(points, points, 9, point_lengths=lengths, backend=name) for name in ("numba", "torch")
    )
    assert torch.equal(found, expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [3, 300])
def test_the_distances_that_a_search_measures_are_those_of_the_reference(four_threads, kind, size):
    queries, points, query_lengths, lengths = clouds(kind, 200, size)
    for k in (1, 9):
        found, expected = (
            ops.knn(queries, points, k, query_lengths=query_lengths, point_lengths=lengths, backend=name)
            for name in ("numba", "torch")
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("k", [1, 4])
def test_a_search_is_exact_within_its_reach(k):
    queries, points, *_ = clouds("scattered", 500, 900)
    distances, expected = ops.knn(queries, points, k, backend="torch")
    (found,), near = knn_together(Search(queries, points, k, reach=0.06)), distances < 0.0599
    assert near.any() and not near.all()
    assert torch.equal(found[near], expected[near]) and found.min() >= 0 and found.max() < 900


@pytest.mark.parametrize("points", [torch.zeros(1, 9, 2), torch.zeros(1, 9, 3).half()])
def test_the_operator_refuses_what_native_code_would_misread(points):
    with pytest.raises(ValueError, match="a search needs"):
        torch.ops.sumi_refiner.knn(points, None, points, None, 1, None)


def test_a_trace_of_real_tensors_records_the_search():
    traced = make_fx(lambda one, other: ops.knn(one, other, 3))(*clouds("scattered", 20, 50)[:2])
    others = clouds("scattered", 20, 50, seed=1)[:2]
    torch.testing.assert_close(traced(*others), ops.knn(*others, 3))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_distances_keep_their_forward_derivative():
    query, point = torch.tensor([[[3.0, 4, 0]]]), torch.zeros(1, 1, 3)
    with forward_ad.dual_level():
        distance, _ = ops.nearest(forward_ad.make_dual(query, query), point)
        assert forward_ad.unpack_dual(distance).tangent.item() == pytest.approx(5)


def test_ties_at_distance_zero_survive_flushing_subnormal_numbers():
    points = clouds("ties", 1, 300)[1]
    expected = ops.knn_indices(points, points, 5, backend="torch")
    torch.set_flush_denormal(True)
    try:
        assert torch.equal(ops.knn_indices(points, points, 5), expected)
    finally:
        torch.set_flush_denormal(False)


def test_a_large_cloud_agrees_with_scipy():
    queries, points, *_ = clouds("outlier", 2000, 100_000)
    expected, _ = KDTree(points[0]).query(queries[0], 2)
    np.testing.assert_allclose(ops.knn(queries[:1], points[:1], 2)[0][0], expected, rtol=1e-6)


def test_coordinates_at_the_ends_of_float32_stay_in_range():
    points = (2 * clouds("scattered", 1, 500)[1] - 1) * torch.tensor([3e38, 1e-44])[:, None, None]
    for indices in (ops.knn_indices(points, points, 3), ops.farthest_points(points, 50)):
        assert indices.min() >= 0 and indices.max() < 500


@pytest.mark.parametrize("outliers", [[], [[1e6, 0, 0]]])
def test_the_curve_steps_from_each_cell_to_one_beside_it(outliers):
    grid = np.random.default_rng(0).permutation(np.indices((4, 4, 4)).reshape(3, -1).T).tolist()
    points = np.array(grid + outliers, np.float32)
    steps = np.abs(np.diff(points[curve_order(points)][:64], axis=0)).sum(1)
    assert (steps == 1).all()


@pytest.mark.parametrize("batch", [1, 5])
def test_threads_give_the_same_result(four_threads, batch):
    first, second = torch.rand(2, batch, 300, 3, generator=torch.Generator().manual_seed(0))
    for function, arguments in [
        (metrics.chamfer_l1, (first, second)),
        (ops.knn_indices, (first, second, 4)),
        (ops.farthest_points, (first, 30)),
    ]:
        assert torch.equal(function(*arguments), function(*arguments, backend="torch"))


def test_concurrent_calls(four_threads):
    pairs = [clouds("scattered", 500, 900, seed)[:2] for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda pair: ops.knn_indices(*pair, 4), pairs))
    for pair, result in zip(pairs, results, strict=True):
        assert torch.equal(result, ops.knn_indices(*pair, 4))


@pytest.mark.skipif(sys.platform != "linux", reason="Windows has no fork, and on macOS it is unsafe")
def test_a_worker_forked_after_the_threads_started(four_threads):
    points = clouds("scattered", 1, 900)[1]
    expected = ops.knn_indices(points, points, 4)
    loader = torch.utils.data.DataLoader(
        [points],
        collate_fn=lambda batch: ops.knn_indices(batch[0], batch[0], 4),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert torch.equal(next(iter(loader)), expected)


def test_kernels_compile_where_no_cache_can_be_written(monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError

    monkeypatch.setattr(numba.core.caching.tempfile, "TemporaryFile", refuse)
    doubled = kernel(lambda value: 2 * value)
    assert doubled(4) == 8
    assert doubled.stats.cache_path is None
