import pytest
import torch

from sumi_refiner import metrics, ops
from sumi_refiner.ops import dispatch
from tests.ops.cases import clouds


@pytest.mark.parametrize(("device", "name"), [("cpu", "numba"), ("mps", "torch")])
def test_default_back_end(device, name):
    assert dispatch.load_backend(None, device).__name__ == f"sumi_refiner.ops.{name}_backend"


def test_numba_refuses_other_devices():
    with pytest.raises(ValueError, match="needs CPU tensors"):
        dispatch.load_backend("numba", "cuda")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where CUDA kernels cannot run")
def test_a_cuda_back_end_that_cannot_run_is_passed_over_with_a_warning():
    pytest.importorskip("triton")
    with pytest.warns(UserWarning, match="back end cannot run here"):
        assert dispatch.load_backend.__wrapped__(None, "cuda").__name__.endswith("torch_backend")


def test_everything_compiles_into_one_graph_for_any_size():
    def loss(queries, points, lengths):
        picked = ops.gather_rows(points, ops.farthest_points(points, points.shape[1] // 2, lengths=lengths))
        distances, _ = ops.knn(queries, picked, 3)
        return distances.mean() + metrics.chamfer_l1(queries, points, target_lengths=lengths).sum()

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for size, compiled_before in [(30, False), (44, True)]:
        queries, points, _, lengths = clouds("ragged", 20, size)
        inputs = queries.requires_grad_(), points.requires_grad_()
        with torch._dynamo.config.patch(error_on_recompile=compiled_before):
            results = [function(*inputs, lengths) for function in (compiled, loss)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(result, inputs) for result in results))


def test_declared_shapes_are_the_real_ones():
    queries, points, query_lengths, lengths = clouds("ragged", 5, 7)
    for operator, arguments in [
        (torch.ops.sumi_refiner.knn, (queries, query_lengths, points, lengths, 9, None)),
        (torch.ops.sumi_refiner.nearest_both_ways, (queries, None, points, lengths, None)),
        (torch.ops.sumi_refiner.matching, (queries, query_lengths, points, lengths, None)),
        (torch.ops.sumi_refiner.farthest_points, (points, lengths, 4, None)),
    ]:
        results = torch.library.opcheck(
            operator.default, arguments, test_utils=("test_schema", "test_faketensor")
        )
        assert set(results.values()) == {"SUCCESS"}
