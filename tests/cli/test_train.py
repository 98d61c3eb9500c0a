import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sumi_refiner import SUMICompletion, SUMIRefiner
from sumi_refiner.io import read_points, write_points
from tests.data.own_files import write_boxes, write_pairs


def test_from_a_folder_of_meshes_to_a_table_and_a_completion(command, tmp_path):
    shapes, run = write_boxes(tmp_path / "shapes"), tmp_path / "run"
    options = ["--max-steps", 2, "--no-augment", "--up", "z", "-m", "depth=2", "-m", "variant=local"]
    assert str(run) in command("train", shapes, "-o", run, "--preset", "tiny", *options)
    saved = json.loads((run / "run.json").read_text())["settings"]
    assert (saved["max_steps"], saved["augment"], saved["turn"], saved["batch_size"]) == (2, False, True, 4)
    assert SUMICompletion.from_pretrained(run).config["depth"] == 2
    board = EventAccumulator(str(run / "logs")).Reload()
    assert board.Scalars("train/loss")[0].step == board.Images("val/completions")[0].step == 2

    sizes = ["--scan-points", 256, "--target-points", 512, "--up", "z"]
    assert "with --up z" in command("evaluate", shapes, "--model", run, status=1)
    report = json.loads(command("evaluate", shapes, "--model", run, "--json", *sizes))
    assert (report["split"], report["samples"]) == ("val", 4)
    assert report["cd_l1"] == pytest.approx(board.Scalars("val/cd_l1")[0].value, rel=1e-5)
    unseen = write_boxes(tmp_path / "unseen", 2, seed=1)
    assert "split: all, 8 samples of 2 shapes" in command("evaluate", unseen, "--model", run, *sizes)

    scan = write_pairs(tmp_path / "pairs") / "partial" / "part0" / "left.ply"
    command("complete", scan, "-o", tmp_path / "whole.ply", "--model", run)
    assert len(read_points(tmp_path / "whole.ply")) > len(read_points(scan))
    assert "--resume" in command("train", shapes, "-o", run, status=1)
    assert "saved the best" in command("train", shapes, "-o", run, "--resume")


def test_saved_predictions_are_scored(command, tmp_path):
    complete = write_pairs(tmp_path) / "complete"
    assert json.loads(command("evaluate", complete, "--predictions", complete, "--json"))["f_score"] == 1
    assert "no --model" in command("evaluate", complete, "--predictions", complete, "--model", ".", status=1)


def test_from_a_folder_of_predictions_to_a_fine_tuned_refiner(command, tmp_path):
    pairs, run = write_pairs(tmp_path / "pairs", sizes=(1200, 1500, 1300)), tmp_path / "run"
    saved, rng = shutil.copytree(pairs / "partial", tmp_path / "saved"), np.random.default_rng(0)
    for file in saved.rglob("*.ply"):
        cloud = read_points(pairs / "complete" / f"{file.parent.name}.npy")
        write_points(file, cloud + rng.normal(0, 0.15, cloud.shape))

    def report(*options):
        return json.loads(command("evaluate", pairs, "--predictions", saved, "--json", *options))

    bundled = report("--refine", "--split", "val")
    assert bundled["before"]["cd_l1"] == report("--split", "val")["cd_l1"]

    options = ["--max-steps", 2, "--batch-size", 2, "--warmup-steps", 0]
    command("train", pairs, "--predictions", saved, "-o", run, *options)
    command("train", pairs, "-o", run, "--resume", "--max-steps", 3)
    progress = json.loads((run / "progress.json").read_text())
    assert progress["history"][0]["cd_l1"] == pytest.approx(bundled["after"]["cd_l1"], rel=1e-3)
    start, last = (
        each.state_dict()
        for each in (SUMIRefiner.from_pretrained(), SUMIRefiner.from_pretrained(run / "last"))
    )
    assert not all(torch.equal(start[name], last[name]) for name in start)
    tuned = report("--refine", "--model", run)
    assert tuned["before"]["cd_l1"] == bundled["before"]["cd_l1"]
    assert tuned["after"]["cd_l1"] == pytest.approx(progress["best_score"], rel=1e-3)

    assert "needs --predictions" in command("evaluate", pairs, "--refine", status=1)
    varied = ["--predictions", saved, "-o", tmp_path / "other", "--scan-points", 99]
    assert "belongs to its scan" in command("train", pairs, *varied, status=1)


def test_errors_of_use_are_one_line(command, tmp_path):
    assert command("train", tmp_path, "-o", tmp_path / "run", status=1).count("\n") == 1
    assert "NAME=VALUE" in command("train", tmp_path, "-o", tmp_path / "run", "-m", "wide", status=1)


def test_help_lists_the_settings_without_importing_torch():
    program = "import sys; sys.modules['torch'] = None; from sumi_refiner.cli import main; main()"
    assert "--learning-rate" in subprocess.check_output(
        [sys.executable, "-c", program, "train", "--help"], text=True
    )
