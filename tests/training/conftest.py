import pytest

from sumi_refiner.training.monitor import Monitor
from tests.data.own_files import write_boxes


@pytest.fixture(scope="session")
def boxes(tmp_path_factory):
    return write_boxes(tmp_path_factory.mktemp("boxes"), 5)


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    """Drawing takes longer than these runs do. The command's tests draw."""
    monkeypatch.setattr(Monitor, "picture", lambda *arguments: None)
