import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("sumi_refiner/weights/**/README.md"), *sorted(ROOT.glob("docs/*.md"))]
PUBLIC_MODULES = ["adapters", "data", "graphs", "io", "metrics", "ops", "training", "view"]
# A block marked "needs" depends on something that a test cannot have, such as a GPU or a host's checkout.
BLOCK = re.compile(r"(<!-- needs:[^\n]*-->\n+)?```python\n(.*?)```", re.DOTALL)


def runnable_blocks(page):
    return [code for needs, code in BLOCK.findall(page.read_text(encoding="utf-8")) if not needs]


@pytest.mark.parametrize("page", list(filter(runnable_blocks, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code in runnable_blocks(page):
        exec(compile(code, page.name, "exec"), namespace)


@pytest.mark.parametrize("name", ["", *(f".{name}" for name in PUBLIC_MODULES)])
def test_the_api_page_covers_every_public_name(name):
    sections = (ROOT / "docs/api.md").read_text(encoding="utf-8").split("\n## ")
    (section,) = (text for text in sections if text.startswith(f"`sumi_refiner{name}`"))
    module = importlib.import_module(f"sumi_refiner{name}")
    for public in module.__all__:
        assert hasattr(module, public) and re.search(rf"`{public}\b", section), public


def test_links_lead_to_files():
    for page in [*PAGES, *ROOT.glob("examples/*/README.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
