import functools
from types import SimpleNamespace

import pytest
import torch

from sumi_refiner import metrics, ops
from sumi_refiner.ops import dispatch
from tests.ops.cases import check_chamfer, check_knn, check_sampling, clouds


def default_on(device):
    return dispatch.load_backend(None, device).__name__.removeprefix("sumi_refiner.ops.")


@pytest.fixture
def cards(monkeypatch):
    """Cards that note each probe's device, and a Triton alone that raises the next of `errors`, if any."""
    cards = SimpleNamespace(probed=[], errors=[], installed={"triton"}, capturing=False)

    def sample(cloud, count):
        cards.probed.append(str(cloud.points))
        if cards.errors:
            raise cards.errors.pop()

    triton, imported = SimpleNamespace(__name__="triton_backend", farthest_points=sample), dispatch._imported
    monkeypatch.setattr(dispatch, "_imported", lambda name: triton if name == "triton" else imported(name))
    monkeypatch.setattr(dispatch, "_fastest_on_cuda", functools.cache(dispatch._fastest_on_cuda.__wrapped__))
    monkeypatch.setattr(dispatch, "find_spec", lambda name: name if name in cards.installed else None)
    monkeypatch.setattr(torch, "zeros", lambda *shape, device: device)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: cards.capturing)
    return cards


@pytest.mark.parametrize(("device", "name"), [("cpu", "numba_backend"), ("mps", "copying_backend")])
def test_default_back_end(device, name):
    assert default_on(device) == name


def test_without_triton_a_card_gets_the_cpus_searches_and_one_warning(cards):
    cards.installed.clear()
    with pytest.warns(UserWarning, match="cuda:1 run on the CPU.*triton is not installed") as caught:
        assert default_on("cuda:1") == default_on("cuda:1") == "copying_backend"
    assert len(caught) == 1
    cards.capturing = True
    assert default_on("cuda:1") == "torch_backend"


def test_each_card_is_probed_once_and_on_its_own(cards):
    cards.errors.append(RuntimeError("too old a card"))
    with pytest.warns(UserWarning, match=r"triton cannot run here \(too old a card"):
        assert default_on("cuda:2") == default_on("cuda:2") == "copying_backend"
    assert default_on("cuda:1") == default_on("cuda:1") == "triton_backend"
    assert cards.probed == ["cuda:2", "cuda:1"]


@pytest.mark.parametrize(
    "error",
    [torch.cuda.OutOfMemoryError("CUDA out of memory."), RuntimeError("Triton Error [CUDA]: out of memory")],
)
def test_a_lack_of_memory_is_not_held_against_a_back_end(cards, error):
    cards.errors.append(error)
    with pytest.raises(type(error), match="out of memory"):
        default_on("cuda:1")
    assert default_on("cuda:1") == "triton_backend"


@pytest.mark.parametrize("device", ["cpu", *["mps"] * torch.backends.mps.is_available()])
def test_searches_on_copies_agree_with_the_reference(monkeypatch, device):
    try:
        torch.zeros(1, device=device)
    except RuntimeError:
        pytest.skip("this virtual machine lists a GPU that it cannot use")
    imported = dispatch._imported
    monkeypatch.setattr(dispatch, "_imported", lambda name: imported(name.replace("numba", "copying")))
    check_knn(None, device, "ragged", 20, 50, 4)
    check_chamfer(None, device, "ragged", 20, 50)
    check_sampling(None, device, "ragged", 50, 9)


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
