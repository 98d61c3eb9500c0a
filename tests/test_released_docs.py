"""A program that follows the docs of the last release keeps working."""

import subprocess

import pytest

from tests.test_docs import BLOCK, ROOT

RELEASE = "1ac2ab5"


@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{name}.md" for name in ("module", "hosts", "metrics", "scans", "training"))],
)
def test_a_released_pages_code_runs(page, tmp_path, monkeypatch):
    shown = subprocess.run(
        ["git", "show", f"{RELEASE}:{page}"], cwd=ROOT, capture_output=True, encoding="utf-8"
    )
    if shown.returncode:
        pytest.skip(f"needs the repository's history, back to {RELEASE}")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for needs, code in BLOCK.findall(shown.stdout):
        if not needs:
            exec(compile(code, page, "exec"), namespace)
