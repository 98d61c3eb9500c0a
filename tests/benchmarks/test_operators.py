import pytest
import torch

from benchmarks import operators, timing


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr(timing, "_seconds_a_call", lambda *arguments: 1.0)


@pytest.mark.parametrize("place", operators.PLACES)
def test_chamfer_agrees_with_its_peer(place):
    assert operators.chamfer_row(100, 300, place).peer == "pykdtree"


def test_knn_and_sampling_rows():
    assert operators.knn_row(200, 16).peer == "pykdtree"
    assert operators.sampling_row(2048, 16).work == "sampling 2,048 -> 16"


def test_a_wrong_result_is_never_timed(monkeypatch):
    monkeypatch.setattr(operators.metrics, "chamfer_l1", lambda *clouds: torch.ones(1))
    with pytest.raises(AssertionError):
        operators.chamfer_row(100, 300, "near")


def test_the_gpu_rows_run_on_the_cpu():
    rows = operators.gpu_rows("cpu", batch=2, sizes=[(64, 64)])
    assert [row.work.split()[0] for row in rows] == ["Chamfer", "Chamfer", "kNN", "sampling"]
