import json
import shutil

import numpy as np
import pytest
import torch

from benchmarks.small_sets import box_points, write_mvp, write_pcn, write_shapenet
from sumi_refiner import SUMICompletion
from sumi_refiner.data import open_data
from sumi_refiner.io import write_points
from sumi_refiner.training import evaluate, train
from sumi_refiner.training import run as run_module
from sumi_refiner.training.plan import make_model, plan_run
from sumi_refiner.training.run import Run
from sumi_refiner.training.settings import PRESETS, Settings
from sumi_refiner.weights import BUNDLED
from tests.data.own_files import write_boxes
from tests.training.runs import QUICK, saved_tensors, small_model


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_training_lowers_the_score_and_the_run_is_its_best_model(boxes, tmp_path):
    data = open_data(boxes, scan_points=128, target_points=512, augment=False, turn=False)
    settings = {"max_steps": 30, "val_every": 1000, "val_samples": 4}
    train(data, tmp_path, **QUICK | settings | {"max_steps": 1, "learning_rate": 5e-3})
    train(data, tmp_path, resume=True, max_steps=30)
    # A rate that wrecks the model, so that the last one is not the best.
    progress = train(data, tmp_path, resume=True, max_steps=32, learning_rate=0.5)
    first, best, last = (entry["cd_l1"] for entry in progress.history)
    assert best < 0.9 * first and best < last and progress.best_step == 30
    for folder, score in ((tmp_path, best), (tmp_path / "last", last)):
        model = SUMICompletion.from_pretrained(folder)
        assert model.config["frame"] == "scan"
        assert evaluate(model, data.val).overall["cd_l1"] == pytest.approx(score, rel=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_finished_run_goes_on_as_if_it_had_been_longer(boxes, tmp_path, precision):
    settings = QUICK | {"decay_share": 0, "val_every": 2, "precision": precision}
    train(boxes, tmp_path / "extended", max_steps=2, **settings)
    extended = train(boxes, tmp_path / "extended", resume=True, max_steps=4)
    assert extended == train(boxes, tmp_path / "long", max_steps=4, **settings)
    assert extended.skipped_steps < 3
    assert_identical(saved_tensors(tmp_path / "extended"), saved_tensors(tmp_path / "long"))


def test_precision_decides_the_type_that_layers_compute_in(boxes, tmp_path):
    model, seen = small_model(), []
    model.point_features.register_forward_hook(lambda layer, _, out: seen.append((layer.training, out.dtype)))
    train(boxes, tmp_path, model=model, max_steps=1, precision="bf16", **QUICK)
    assert set(seen) == {(True, torch.bfloat16), (False, torch.float32)}


def test_the_moving_average_is_what_is_saved(boxes, tmp_path):
    model, start = small_model(), small_model().state_dict()
    train(boxes, tmp_path, model=model, max_steps=1, average_decay=0.05, **QUICK)
    expected = {name: 0.05 * start[name] + 0.95 * now for name, now in model.state_dict().items()}
    torch.testing.assert_close(saved_tensors(tmp_path)["model.safetensors"], expected, rtol=0, atol=1e-6)
    assert not torch.allclose(expected["child_offsets"], model.child_offsets, rtol=0, atol=1e-5)


def test_the_gradient_is_clipped(boxes, tmp_path):
    model = small_model()
    train(boxes, tmp_path, model=model, max_steps=1, clip_norm=0.01, **QUICK)
    gradient = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
    assert gradient.norm().item() == pytest.approx(0.01, rel=1e-3)


def spoiled(good_steps):
    model, steps = small_model(), iter(range(1000))
    model.loss = lambda *pair: SUMICompletion.loss(*pair) * (1 if next(steps) in good_steps else torch.nan)
    return model


def test_a_step_whose_loss_is_not_finite_changes_nothing(boxes, tmp_path):
    settings = QUICK | {"decay_share": 0}
    train(boxes, tmp_path / "one", model=small_model(), max_steps=1, **settings)
    assert train(boxes, tmp_path / "two", model=spoiled({0}), max_steps=2, **settings).skipped_steps == 1
    assert_identical(saved_tensors(tmp_path / "two"), saved_tensors(tmp_path / "one"))
    with pytest.raises(ValueError, match=r"not finite for 20 steps in a row, last at step 21 on box"):
        train(
            boxes,
            tmp_path / "lost",
            model=spoiled({0}),
            max_steps=99,
            val_every=99,
            save_seconds=0,
            **settings,
        )
    assert Run(tmp_path / "lost").read_checkpoint()[1].step == 1


def test_a_run_or_other_files_are_never_overwritten(boxes, tmp_path, monkeypatch):
    run = tmp_path / "run"
    train(boxes, run, max_steps=2, resume=True, **QUICK)
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    for data, folder, options, message in [
        (boxes, run, QUICK, "already holds a run"),
        (boxes, run / "last", QUICK | {"resume": True}, r"not empty \(config\.json"),
        (boxes, run, {"resume": True, "batch_size": 8}, "has batch_size=2, and cannot resume with 8"),
        (boxes, run, {"resume": True, "preset": "scratch"}, "has preset=tiny"),
        (boxes, run, {"resume": True, "max_steps": 1}, "at step 2, past the 1"),
        (write_boxes(tmp_path / "other", 3), run, {"resume": True}, "does not hold the samples"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(data, folder, **options)
    monkeypatch.setattr(run_module, "LOCK_SECONDS", 0)
    with Run(run).claimed(), pytest.raises(ValueError, match="another process is training"):
        train(boxes, run, resume=True, max_steps=3)
    assert {file: file.read_bytes() for file in run.rglob("*") if file.is_file()} == before

    (run / "checkpoint.safetensors").write_bytes(before[run / "checkpoint.safetensors"][:-9])
    with pytest.raises(ValueError, match=r"cannot read .*checkpoint\.safetensors"):
        train(boxes, run, resume=True)
    (run / "run.json").write_text(json.dumps(json.loads(before[run / "run.json"]) | {"format_version": 2}))
    with pytest.raises(ValueError, match="format version is 2"):
        train(boxes, run, resume=True)


def test_a_best_model_outlives_its_checkpoint(tmp_path):
    shapes, run = write_boxes(tmp_path / "shapes", 3), tmp_path / "run"
    checkpoint, best = run / "checkpoint.safetensors", run / "model.safetensors"
    train(shapes, run, max_steps=1, learning_rate=5e-3, seed=1, **QUICK)
    backup = checkpoint.read_bytes()
    assert train(shapes, run, resume=True, max_steps=10).best_step == 10
    weights = best.read_bytes()

    checkpoint.unlink()
    with pytest.raises(ValueError, match=r"is gone.*--start-from"):
        train(shapes, run, resume=True)
    checkpoint.write_bytes(backup)
    progress = train(shapes, run, resume=True, max_steps=2)
    first, second = (entry["cd_l1"] for entry in progress.history)
    assert progress.best_score < second < first and progress.best_step == 10
    assert best.read_bytes() == weights

    best.unlink()
    assert train(shapes, run, resume=True).best_step == 2 and best.exists()
    with pytest.raises(ValueError, match=r"validation shapes .* have changed"):
        train(write_boxes(shapes, 3, seed=1), run, resume=True, max_steps=3)


def test_a_run_killed_before_its_best_model_was_written_writes_it_on_resuming(boxes, tmp_path, monkeypatch):
    settings = QUICK | {"max_steps": 4, "val_every": 2}
    unbroken = train(boxes, tmp_path / "unbroken", **settings)
    assert unbroken.best_step == 4
    save, calls = SUMICompletion.save_pretrained, iter(range(9))
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(
            SUMICompletion, "save_pretrained", lambda *given: 1 / (next(calls) - 2) and save(*given)
        )
        train(boxes, tmp_path / "killed", **settings)
    assert train(boxes, tmp_path / "killed", resume=True) == unbroken
    assert_identical(saved_tensors(tmp_path / "killed"), saved_tensors(tmp_path / "unbroken"))


def test_a_setting_that_the_data_cannot_follow_is_refused(boxes, tmp_path):
    pcn = write_pcn(tmp_path / "pcn", categories=1, points=512)
    for data, options, message in [
        (pcn, {"up": "z"}, "layout of PCN.*up=z cannot be followed"),
        (open_data(boxes), {"up": "z"}, "up cannot be applied to data that is already open"),
        (boxes, {"host_rate_share": 0.5}, "only to a patched host"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(data, tmp_path / "run", preset="tiny", **options)


def test_fine_tuning_keeps_its_starting_model_until_it_is_beaten(boxes, tmp_path):
    small_model(frame="data").save_pretrained(tmp_path / "start")
    progress = train(
        boxes, tmp_path / "run", start_from=tmp_path / "start", max_steps=2, learning_rate=0.5, **QUICK
    )
    assert progress.best_step == 0
    assert SUMICompletion.from_pretrained(tmp_path / "run").config["frame"] == "scan"
    assert_identical(saved_tensors(tmp_path / "run")["model.safetensors"], small_model().state_dict())
    shutil.rmtree(tmp_path / "start")
    assert train(boxes, tmp_path / "run", resume=True, max_steps=3, learning_rate=0).step == 3


def test_own_data_starts_from_the_bundled_model(boxes, tmp_path):
    record, data = plan_run(boxes, None, None, {})
    model = make_model(record.settings, data, Run(tmp_path))
    assert_identical(model.state_dict(), SUMICompletion.from_pretrained(BUNDLED).state_dict())
    with pytest.raises(ValueError, match=r"do not fit .*width.* --preset scratch"):
        train(boxes, tmp_path, model_args={"width": 32})


def test_clouds_of_any_size_train_a_model_that_makes_16384_points(tmp_path):
    for count in (10_000, 9_001, 500):
        write_points(tmp_path / f"{count}.npy", box_points(np.random.default_rng(count), count))
    model_args = {"dense_points": 16384}
    train(tmp_path, tmp_path / "run", max_steps=1, target_points=16384, model_args=model_args, **QUICK)
    assert SUMICompletion.from_pretrained(tmp_path / "run")(torch.rand(1, 99, 3)).dense.shape == (1, 16384, 3)


@pytest.mark.parametrize(
    ("write", "preset", "epochs", "dense_points"),
    [
        (lambda root: write_pcn(root, categories=2), "pcn", 350, 16384),
        (lambda root: write_shapenet(root) / "ShapeNet-34", "shapenet", 350, 8192),
        (lambda root: write_mvp(root, scan_points=128, densities=(4096,)), "mvp", 40, 4096),
    ],
)
def test_each_benchmark_gets_the_papers_run_and_trains_without_its_test_split(
    tmp_path, write, preset, epochs, dense_points
):
    root, run = write(tmp_path / "data"), tmp_path / "run"
    for file in (tmp_path / "data").rglob("*.*"):
        if "test" in str(file.relative_to(tmp_path)):
            file.write_text("damaged")
    record, data = plan_run(root, None, None, {})
    assert (record.preset, record.settings.epochs, record.settings.batch_size) == (preset, epochs, 16)
    paper = PRESETS[f"{preset}-paper"].changed({"model_args": {"width": 16, "refiner_width": 16, "depth": 1}})
    config = make_model(paper, data, Run(run)).config
    assert (config["variant"], config["frame"], config["dense_points"]) == ("paper", "data", dense_points)
    assert train(root, run, max_steps=1, **QUICK | {"scan_points": 2048}).best_step == 1


def test_the_rate_rises_holds_and_falls():
    settings = Settings(epochs=3, batch_size=4, warmup_steps=2, decay_share=0.4)
    assert settings.steps(13) == 10
    assert [settings.rate_factor(step, 10) for step in range(10)] == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "huge"}, "unknown preset 'huge'; there are: finetune"),
        ({"lr": 1}, "unknown setting lr"),
        ({"max_steps": 0}, "max_steps must be at least 1"),
        ({"learning_rate": float("nan")}, "learning_rate must be"),
        ({"optimizer": "sgd"}, "one of adamw, muon"),
        ({"model_args": {"height": 3}}, "height"),
    ],
)
def test_a_bad_setting_is_named_before_anything_is_written(boxes, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        train(boxes, tmp_path / "run", **QUICK | options)
    assert not (tmp_path / "run").exists()
