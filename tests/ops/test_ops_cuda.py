import pytest
import torch

from sumi_refiner import metrics, ops
from sumi_refiner.ops.dispatch import load_backend
from tests.ops.cases import KINDS, check_chamfer, check_knn, check_sampling, clouds

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DEVICE = "cuda"


@pytest.fixture
def triton_backend():
    pytest.importorskip("triton")
    return load_backend("triton", DEVICE)


def everything(queries, points, lengths):
    return (
        metrics.chamfer_l1(queries, points, target_lengths=lengths),
        metrics.f_score(queries, points, target_lengths=lengths),
        *ops.knn(queries, points, 16, point_lengths=lengths),
        ops.farthest_points(points, 64, lengths=lengths),
    )


def inputs(size, seed=0):
    queries, points, _, lengths = clouds("ragged", size, size, seed)
    return queries.to(DEVICE), points.to(DEVICE), lengths.to(DEVICE)


def test_triton_is_the_default(triton_backend):
    assert load_backend(None, DEVICE) is triton_backend


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tiled", [False, True])
def test_search_agrees_with_the_reference(triton_backend, monkeypatch, kind, tiled):
    monkeypatch.setattr(triton_backend, "PAIRS_WORTH_SORTING", 0 if tiled else 2**62)
    for query_size, size in [(1, 1), (300, 9001)]:
        check_chamfer("triton", DEVICE, kind, query_size, size)
        check_knn("triton", DEVICE, kind, query_size, size, 1)
        check_knn("triton", DEVICE, kind, query_size, size, 13)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [1, 2000, 20000])
def test_sampling_agrees_with_the_reference(triton_backend, kind, size):
    check_sampling("triton", DEVICE, kind, size, 200)


def test_a_million_points_agree_with_the_cpu(triton_backend):
    queries, points, *_ = clouds("scattered", 10_000, 1_000_000)
    on_card = ops.knn(queries.to(DEVICE), points.to(DEVICE), 4)[0]
    torch.testing.assert_close(on_card.cpu(), ops.knn(queries, points, 4)[0], rtol=1e-5, atol=0)


@pytest.mark.parametrize("backend", ["torch", "numba", "pytorch3d"])
def test_other_back_ends_agree_with_the_reference(backend):
    pytest.importorskip(backend)
    check_chamfer(backend, DEVICE, "ragged", 100, 300)
    check_knn(backend, DEVICE, "ragged", 100, 300, 8)
    check_sampling(backend, DEVICE, "ragged", 300, 50)


@pytest.mark.parametrize("size", [500, 16384])
def test_the_host_never_waits(triton_backend, size):
    queries, *rest = inputs(size)
    everything(queries, *rest)
    torch.cuda.set_sync_debug_mode("error")
    try:
        everything(queries.requires_grad_(), *rest)[0].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert queries.grad.isfinite().all()


@pytest.mark.parametrize("size", [500, 16384])
def test_a_cuda_graph_replays_on_new_clouds(triton_backend, size):
    captured_inputs, new_inputs = inputs(size), inputs(size, seed=1)
    expected = everything(*new_inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = everything(*captured_inputs)
    for captured, new in zip(captured_inputs, new_inputs, strict=True):
        captured.copy_(new)
    graph.replay()
    torch.testing.assert_close(results, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_a_second_card_leaves_the_first_alone():
    held = torch.cuda.memory_allocated(0)
    torch.cuda.reset_peak_memory_stats(0)
    check_knn(None, "cuda:1", "ragged", 100, 300, 8)
    check_sampling(None, "cuda:1", "ragged", 300, 50)
    assert torch.cuda.max_memory_allocated(0) <= held


def test_lengths_out_of_range_are_clamped():
    queries, points, _ = inputs(100)
    found = ops.knn_indices(queries, points, 2, point_lengths=torch.tensor([10**9, -5], device=DEVICE))
    assert torch.equal(found[:1], ops.knn_indices(queries[:1], points[:1], 2))
    assert not found[1].any()


@pytest.mark.parametrize("backend", [None, "torch"])
def test_emd_and_dcd_agree_with_the_cpu(backend):
    first, second, *_ = clouds("scattered", 200, 200)
    for metric in (metrics.emd, metrics.dcd):
        score = metric(first.cuda(), second.cuda(), backend=backend)
        torch.testing.assert_close(score, metric(first, second).cuda(), rtol=0.01, atol=0)
