from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="let the CPU play the card in the CUDA tests")


@pytest.fixture(scope="session")
def card(request):
    """The type of device that the CUDA tests hold against the CPU."""
    import torch

    if torch.cuda.is_available():
        return "cuda"
    return "cpu" if request.config.getoption("--rehearse") else pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def shared_data():
    """Third-party meshes, scans and golden values, which are kept beside the checkout and not in it."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the third-party data in ../shared/data")
    return folder


@pytest.fixture
def unfused(monkeypatch):
    """Run geometry as plain torch, as a traced module does. A kernel's rounding can draw other points."""
    monkeypatch.setattr("sumi_refiner.ops.fusion.are_ordinary", lambda tensors: False)
