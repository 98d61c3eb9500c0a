import csv
import json
import shutil
import subprocess

import pytest
import torch
from markdown_it import MarkdownIt

from benchmarks.small_sets import write_shapenet
from sumi_refiner import metrics
from sumi_refiner.data import open_data
from sumi_refiner.evaluation.provenance import Provenance
from sumi_refiner.evaluation.table import Table
from sumi_refiner.training import compare, evaluate
from tests.data.own_files import write_pairs
from tests.evaluation.test_comparison import scores_of

AWKWARD = [r"[x] \input{a} 5% & $b^2$ #_~ --", "*a* | <b>c</b> `d` [e](f) &amp;", "=1+1", "007"]


def unchanged(partial):
    return partial


def table_of(names, categories):
    """Each method's scores are 1, 2, 3, ... times its place."""
    return Table(
        {
            name: scores_of([place * (row + 1) for row in range(len(categories))], categories)
            for place, name in enumerate(names, 1)
        }
    )


def saved(table, path):
    table.save(path)
    return path.read_text(encoding="utf-8")


def test_costly_metrics_are_scored_only_on_request(tmp_path):
    test = open_data(write_shapenet(tmp_path, points=128) / "ShapeNet-34").test
    assert list(evaluate(unchanged, test, limit=1).per_sample) == ["cd_l1", "cd_l2", "f_score"]
    scores = evaluate(unchanged, test, limit=1, metrics="all")
    assert list(scores.columns.values())[3:] == ["CD-L1", "CD-L2", "F-score", "DCD", "EMD"]
    pair = [torch.from_numpy(cloud)[None] for cloud in test[test.labels.index(scores.labels[0])]]
    expected = {"emd": 1000 * metrics.emd(*pair).item(), "dcd": metrics.dcd(*pair).item()}
    assert evaluate(unchanged, test, limit=1, metrics="EMD, dcd").overall == expected
    with pytest.raises(ValueError, match="any of cd_l1, cd_l2, f_score, dcd, emd; got 'iou'"):
        evaluate(unchanged, test, metrics="iou")


def test_no_method_is_scored_on_a_shape_that_any_was_trained_on(tmp_path):
    pairs = write_pairs(tmp_path / "pairs")
    trained, other = torch.nn.Identity(), torch.nn.Identity()
    trained.source_folder = tmp_path / "run"
    Provenance([open_data(pairs).split("all").identities()["part1"]], [], {}).write(trained.source_folder)
    table = compare({"saved": pairs / "partial", "other": other, "trained": trained}, pairs)
    for scores in table.methods.values():
        assert {label.shape for label in scores.labels} == {"part0", "part2"}
    assert table.change("trained").mean == pytest.approx(0, abs=1e-5)
    assert "training shapes (other): not recorded" in str(table) and "1 left out" in str(table)
    with pytest.raises(ValueError, match="only saved predictions can be refined"):
        compare({"other": other}, pairs, refine=True)


def test_changes_are_against_the_first_method_and_against_a_refined_methods_base():
    table = Table(table_of("abc", "xxxyyy").methods, bases={"c": "b"})
    changes = {(each["method"], each["against"]): each["emd"] for each in table.to_dict()["changes"]}
    assert {pair: each["mean"] for pair, each in changes.items()} == {
        ("b", "a"): 1,
        ("c", "a"): 2,
        ("c", "b"): 0.5,
    }
    assert changes["c", "b"]["interval"] == (0.5, 0.5)  # Paired: the spread between shapes cancels.
    assert "(+50.0% to +50.0%)" in str(table)


@pytest.mark.parametrize(
    ("categories", "row"),
    [
        ("xxy", r"a & \textbf{1.500} & \textbf{3.000} & \textbf{2.000} \\"),
        ("rstuvwxyz", r"z & \textbf{9.000} & 18.000 \\"),
    ],
)
def test_the_best_is_bold_and_many_categories_go_down_the_page(tmp_path, categories, row):
    by_metric = saved(table_of("ab", categories), tmp_path / "table.tex").split(r"\caption")
    assert row in next(part for part in by_metric if part.startswith("{CD-L1 x 1000 by"))
    assert row not in next(part for part in by_metric if part.startswith("{F-score by"))


def test_csv_and_json_hold_the_figures_and_no_formula(tmp_path):
    table = table_of(AWKWARD, ["@x", "y"])
    rows = list(csv.DictReader(saved(table, tmp_path / "table.csv").splitlines()))
    assert [row["method"] for row in rows[::3]] == [*AWKWARD[:2], "'=1+1", "007"]
    found = [(row["category"], row["dcd"], row["dcd_change"]) for row in rows[3:6]]
    assert found == [("'@x", "2.0", ""), ("y", "4.0", ""), ("overall", "3.0", "1.0")]
    per_sample = json.loads(saved(table, tmp_path / "table.json"))["methods"]["007"]["per_sample"]
    assert (per_sample["name"], per_sample["cd_l1"]) == (["0", "1"], [4, 8])
    with pytest.raises(ValueError, match=r"one of \.tex"):
        table.save(tmp_path / "table.xlsx")


def test_names_stay_text_in_markdown(tmp_path):
    tokens = MarkdownIt().enable("table").parse(saved(table_of(AWKWARD, AWKWARD), tmp_path / "table.md"))
    cells = [token.children for token in tokens if token.type == "inline"]
    plain = [cell[0].content for cell in cells if len(cell) == 1 and cell[0].type == "text"]
    assert len({plain.count(name) for name in AWKWARD[1:]}) == 1 and set(AWKWARD) <= set(plain)


def test_names_stay_text_in_latex(tmp_path):
    text = saved(table_of([AWKWARD[0], "two\nlines"], "xy"), tmp_path / "table.tex")
    escaped = (
        r"{[}x] \textbackslash{}input\{a\} 5\% \& \$b\textasciicircum{}2\$ \#\_\textasciitilde{} -{}- & "
    )
    assert escaped in text and "\nlines" not in text


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="needs pdflatex")
def test_the_latex_compiles(tmp_path):
    table_of(AWKWARD, AWKWARD).save(tmp_path / "scores.tex")
    paper = (
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\input{scores}\end{document}"
    )
    (tmp_path / "paper.tex").write_text(paper)
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, input=b""
    )
    assert done.returncode == 0, done.stdout
