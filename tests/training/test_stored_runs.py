"""Runs stored by commit 1ac2ab5, one with Muon and a moving average. `stored/make.py` wrote them."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file

from sumi_refiner import SUMICompletion
from sumi_refiner.training import evaluate, train
from tests.networks import box_corner


@pytest.fixture(params=["local", "paper"])
def run(request, tmp_path):
    with tarfile.open(Path(__file__).parent / "stored" / f"{request.param}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Early 3.10 and 3.11 have none.
        archive.extractall(tmp_path)
    return tmp_path / "run"


def test_it_opens_and_gives_the_same_cloud(run):
    expected = load_file(run.parent / "expected.safetensors")["output"]
    for folder in (run, run / "last"):
        found = SUMICompletion.from_pretrained(folder)(box_corner()).dense
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_it_resumes_to_the_same_weights_and_scores(run, boxes):
    start = load((run / "model.safetensors").read_bytes())  # Windows cannot replace a file that is mapped.
    expected = load_file(run.parent / "expected.safetensors")
    progress = train(boxes, run, resume=True, max_steps=4)
    history = json.loads((run.parent / "history.json").read_text())
    assert [entry["cd_l1"] for entry in progress.history] == pytest.approx(
        [entry["cd_l1"] for entry in history], rel=1e-3
    )
    found = load_file(run / "last" / "model.safetensors")
    ours, theirs = (
        torch.cat([(end[name] - start[name]).flatten() for name in start]) for end in (found, expected)
    )
    assert (ours - theirs).norm() < 0.01 * theirs.norm()


def test_its_training_shapes_are_worked_out_from_its_data(run, boxes, tmp_path):
    model, sizes = SUMICompletion.from_pretrained(run / "last"), {"scan_points": 64, "target_points": 64}
    assert evaluate(model, boxes, **sizes).origin["training shapes"] == "4 left out"

    changed = shutil.copytree(boxes, tmp_path / "changed")
    (changed / "box0.stl").unlink()
    record = json.loads((run / "run.json").read_text()) | {"data": str(changed.resolve())}
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(ValueError, match="has changed since"):
        evaluate(model, changed, **sizes)
