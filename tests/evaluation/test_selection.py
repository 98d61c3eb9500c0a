import shutil

import pytest
import trimesh

from benchmarks.small_sets import write_mvp, write_shapenet
from sumi_refiner import SUMICompletion
from sumi_refiner.data import open_data
from sumi_refiner.training import evaluate, train
from tests.data.own_files import write_boxes
from tests.training.runs import QUICK, small_model

SIZES = {"scan_points": 64, "target_points": 64, "views": 1}


def scored(model, data, **options):
    return {label.shape for label in evaluate(model, data, **SIZES | options).labels}


def test_training_shapes_are_left_out_by_any_path(boxes, tmp_path):
    run, model = tmp_path / "run", small_model()
    train(boxes, run, model=model, max_steps=1, **QUICK)
    (held_out,) = {label.shape for label in open_data(boxes).val.labels}
    shutil.copytree(run / "last", tmp_path / "moved")
    models = [model, *(SUMICompletion.from_pretrained(folder) for folder in (run, tmp_path / "moved"))]
    assert all(scored(each, boxes) == scored(each, boxes, split="all") == {held_out} for each in models)
    assert len(evaluate(model, open_data(boxes, **SIZES).split("all")).labels) == 1
    assert "training shapes: 4 left out" in str(evaluate(model, boxes, **SIZES))

    copy = tmp_path / "copy"
    write_boxes(copy, 2, seed=1)  # Other shapes, with the names of training shapes.
    for file in boxes.iterdir():
        trimesh.load(file).apply_scale(25.4).export(copy / f"inches {file.stem}.ply")
    assert scored(model, copy, up="z") == {"box0", "box1", f"inches {held_out}"}

    fewer = shutil.copytree(boxes, tmp_path / "fewer")
    next(fewer.glob(f"{held_out}.*")).unlink()
    for split in (None, "val"):
        with pytest.raises(ValueError, match="trained on every shape"):
            scored(model, fewer, split=split)

    train(write_boxes(tmp_path / "more", 2, seed=2), tmp_path / "next", start_from=run, max_steps=1, **QUICK)
    assert scored(SUMICompletion.from_pretrained(tmp_path / "next"), boxes) == {held_out}


def test_validation_leaves_out_training_shapes_too(tmp_path):
    data = write_boxes(tmp_path / "data" / "train", 2).parent
    write_boxes(data / "val", 1)
    with pytest.warns(UserWarning, match="not held-out scores"):
        train(data, tmp_path / "same", max_steps=1, **QUICK)
    write_boxes(data / "val" / "new", 1, seed=1)
    model = small_model()
    progress = train(data, tmp_path / "run", model=model, max_steps=1, **QUICK | {"val_samples": 8})
    new = evaluate(model, open_data(data, scan_points=128, target_points=512).val)
    assert {label.shape for label in new.labels} == {"new/box0"}
    assert progress.best_score == pytest.approx(new.overall["cd_l1"], rel=1e-5)


def test_samples_never_depend_on_the_model_and_the_table_states_their_pose(tmp_path):
    for seed, split in enumerate(("train", "test")):
        write_boxes(tmp_path / "data" / split, 2, seed)
    model = small_model()
    train(tmp_path / "data", tmp_path / "run", model=model, max_steps=1, up="z", turn=False, **QUICK)
    with pytest.raises(ValueError, match="trained on this data with --up z --no-turn"):
        evaluate(model, tmp_path / "data", **SIZES)
    twin = small_model()
    twin.load_state_dict(model.state_dict())
    ours, theirs = (evaluate(each, tmp_path / "data", up="z", turn=False, **SIZES) for each in (model, twin))
    assert (ours.overall, ours.conventions) == (theirs.overall, theirs.conventions)
    assert "up axis: z\nscans: 1 simulated of each shape, at its own heading" in str(ours)
    assert "training shapes: none among these" in str(ours) and "training shapes: not recorded" in str(theirs)
    assert "up axis: y" in str(evaluate(model, write_boxes(tmp_path / "other", 1, seed=3), **SIZES))


def test_a_benchmarks_shapes_are_known_by_name(tmp_path):
    root, model = write_shapenet(tmp_path / "shapenet", points=256), small_model()
    train(root / "ShapeNet-55", tmp_path / "run", model=model, preset="tiny", max_steps=1, val_samples=1)
    with (root / "ShapeNet-Unseen21" / "test.txt").open("a") as file:
        file.write((root / "ShapeNet-55" / "train.txt").read_text())
    assert evaluate(model, root / "ShapeNet-Unseen21", limit=1).origin["training shapes"] == "2 left out"

    mvp = write_mvp(tmp_path / "mvp", labels=(0, 8), densities=(2048,), scan_points=64)
    train(mvp, tmp_path / "mvp run", model=model, preset="tiny", max_steps=1, val_samples=1)
    assert evaluate(model, mvp, limit=1).origin["training shapes"] == "none among these"


def test_a_split_cannot_be_asked_for_another(boxes):
    with pytest.raises(ValueError, match="split='test' cannot be applied to the val split"):
        evaluate(small_model(), open_data(boxes).val, split="test")
