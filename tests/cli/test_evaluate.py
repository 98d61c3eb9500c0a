import json
from pathlib import Path

import numpy as np
import pytest

from sumi_refiner.io import read_points, write_points
from tests.data.own_files import write_pairs


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    """Pairs, and predictions in good/clouds/ and lr=0.1/clouds/."""
    monkeypatch.chdir(tmp_path)
    pairs, rng = write_pairs(Path("pairs"), sizes=(400, 500)), np.random.default_rng(0)
    for folder, noise in (("good", 0.05), ("lr=0.1", 0.2)):
        for scan in pairs.glob("partial/*/*"):
            cloud = read_points(pairs / "complete" / f"{scan.parent.name}.npy")
            file = Path(folder, "clouds", scan.parent.name, scan.name)
            file.parent.mkdir(parents=True, exist_ok=True)
            write_points(file, cloud + rng.normal(0, noise, cloud.shape))


def test_one_command_gives_the_table_of_five_metrics_before_and_after_refining(command):
    methods = ["--predictions", "lr=0.1/clouds", "--predictions", "A&B=good/clouds", "--refine", "--limit", 1]
    printed = command("evaluate", "pairs", *methods, "--metrics", "all", "-o", "a/t.tex", "-o", "t.json")
    report = json.loads(Path("t.json").read_text())["methods"]
    assert list(report) == ["clouds", "clouds + SUMI", "A&B", "A&B + SUMI"]
    assert report["A&B"]["emd"] < report["clouds"]["emd"] != report["clouds + SUMI"]["emd"]
    latex = Path("a/t.tex").read_text()
    assert "method & CD-L1 & CD-L2 & F-score & DCD & EMD" in latex and r"A\&B + SUMI & " in latex
    assert all(f"{scores['emd']:.3f}" in text for scores in report.values() for text in (latex, printed))


def test_folders_of_one_name_are_told_apart_by_their_paths(command):
    methods = ["--predictions", "good/clouds", "--predictions", "lr=0.1/clouds"]
    assert list(json.loads(command("evaluate", "pairs", *methods, "--json"))["methods"]) == methods[1::2]
    assert "one name" in command("evaluate", "pairs", *methods, *methods, status=1)


@pytest.mark.parametrize(
    ("arguments", "output"), [(["evaluate"], "out.csv"), (["figure", "--sample", "part1"], "out.pdf")]
)
def test_only_an_earlier_result_is_replaced(command, arguments, output):
    arguments = [*arguments, "pairs", "--predictions", "good/clouds", "-o"]
    Path(output).write_text("mine")
    assert "--overwrite" in command(*arguments, output, status=1) and Path(output).read_text() == "mine"
    command(*arguments, output, "--overwrite")
    command(*arguments, output)
    assert Path(output).read_bytes().startswith((b'"method"', b"%PDF"))
    assert "within the input" in command(*arguments, f"good/clouds/{output}", "--overwrite", status=1)
    assert "cannot write out.doc" in command(*arguments, "out.doc", status=1)


def test_an_unknown_sample_is_named(command):
    error = command(
        "figure", "pairs", "--predictions", "good/clouds", "--sample", "x", "-o", "f.png", status=1
    )
    assert "sample x. It has: part0/left" in error
