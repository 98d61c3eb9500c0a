import pytest

from sumi_refiner.cli import main


@pytest.fixture(autouse=True)
def _own_record_of_results(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("application")
    monkeypatch.setattr("typer.get_app_dir", lambda name: folder)


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert stopped.value.code == status, printed.err
        return printed.err if status else printed.out

    return run
