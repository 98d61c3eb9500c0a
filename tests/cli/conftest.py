import pytest


@pytest.fixture(autouse=True)
def _own_record_of_results(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("application")
    monkeypatch.setattr("typer.get_app_dir", lambda name: folder)
