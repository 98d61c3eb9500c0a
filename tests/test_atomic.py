from pathlib import Path

import pytest

from sumi_refiner._atomic import atomic_path


@pytest.mark.parametrize(("refusals", "code", "kept"), [(3, 32, "new"), (99, 5, "old"), (1, None, "old")])
def test_a_file_that_windows_has_open_is_waited_for_a_while(tmp_path, monkeypatch, refusals, code, kept):
    path, replace, error = tmp_path / "model", Path.replace, PermissionError(13, "Access is denied")
    error.winerror = code
    errors = [error] * refusals

    def refuse(*paths):
        if errors:
            raise errors.pop()
        replace(*paths)

    path.write_text("old")
    monkeypatch.setattr(Path, "replace", refuse)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    try:
        with atomic_path(path) as temporary:
            temporary.write_text("new")
    except PermissionError as failure:
        assert kept == "old" and failure.filename == str(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == [kept]
