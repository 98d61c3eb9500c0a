"""Training, resuming and scoring on a card, which `train` takes by itself, with its loader workers."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch

from sumi_refiner import SUMICompletion, SUMIRefiner
from sumi_refiner.cli import main
from sumi_refiner.data import open_data
from sumi_refiner.io import read_points, write_points
from sumi_refiner.training import evaluate, evaluate_refinement, train
from tests.data.own_files import write_pairs
from tests.networks import UPSAMPLING
from tests.training.runs import QUICK, small_model


@pytest.fixture(scope="module")
def data(card, boxes):
    return open_data(boxes, scan_points=128, target_points=512, augment=False, turn=False)


@pytest.mark.parametrize(("precision", "optimizer"), [("fp32", "adamw"), ("bf16", "muon"), ("fp16", "adamw")])
def test_a_resumed_run_learns_and_its_model_scores_the_same_on_the_cpu(data, tmp_path, precision, optimizer):
    settings = {"precision": precision, "optimizer": optimizer, "average_decay": 0.5, "val_samples": 4}
    train(data, tmp_path, **QUICK | settings, max_steps=2, val_every=1000, learning_rate=5e-3)
    progress = train(data, tmp_path, resume=True, max_steps=30)
    first, last = (entry["cd_l1"] for entry in progress.history)
    assert last < 0.95 * first and progress.skipped_steps < 10
    on_cpu = evaluate(SUMICompletion.from_pretrained(tmp_path), data.val).overall["cd_l1"]
    assert on_cpu == pytest.approx(last, rel=0.05)


@pytest.mark.parametrize("variant", UPSAMPLING)
def test_a_model_is_trained_on_the_card(card, data, tmp_path, variant):
    model = small_model(variant=variant)
    before = copy.deepcopy(model.state_dict())
    assert train(data, tmp_path, model=model, max_steps=2, **QUICK).skipped_steps == 0
    assert {weight.device.type for weight in model.parameters()} == {card}
    assert not all(torch.equal(now.cpu(), before[name]) for name, now in model.state_dict().items())


def test_evaluate_gives_the_cpus_scores(card, data):
    model = small_model()
    expected = evaluate(model, data.val, metrics="all").overall
    found = evaluate(model.to(card), data.val, metrics="all", workers=1).overall
    assert found == pytest.approx(expected, rel=0.05, abs=0.01)


def test_the_commands_fine_tune_and_score_a_refiner(card, tmp_path, capsys):
    def command(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert stop.value.code == 0, printed.err
        return printed.out

    pairs, run = write_pairs(tmp_path / "pairs", sizes=(1200, 1500, 1300)), tmp_path / "run"
    saved, rng = shutil.copytree(pairs / "partial", tmp_path / "saved"), np.random.default_rng(0)
    for file in saved.rglob("*.ply"):
        cloud = read_points(pairs / "complete" / f"{file.parent.name}.npy")
        write_points(file, cloud + rng.normal(0, 0.15, cloud.shape))
    command("train", pairs, "--predictions", saved, "-o", run, "--max-steps", 1, "--batch-size", 2)
    command("train", pairs, "-o", run, "--resume", "--max-steps", 2)
    progress = json.loads((run / "progress.json").read_text())
    assert (progress["step"], progress["skipped_steps"]) == (2, 0)
    report = command("evaluate", pairs, "--predictions", saved, "--refine", "--model", run, "--json")
    on_cpu = evaluate_refinement(saved, pairs, SUMIRefiner.from_pretrained(run)).to_dict()
    for scores in (json.loads(report), on_cpu):
        assert scores["after"]["cd_l1"] == pytest.approx(progress["best_score"], rel=0.05)
