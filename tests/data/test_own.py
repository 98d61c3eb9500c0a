import gc
import io
import pickle
import tempfile
import tracemalloc

import numpy as np
import pytest
import torch
import trimesh

from sumi_refiner.data import open_data
from sumi_refiner.data.batches import Draw, load_batches, training_draws
from sumi_refiner.data.store import ShapeStore
from sumi_refiner.geometry.shape import Shape
from sumi_refiner.io import read_points, write_points
from tests.data.own_files import write_boxes, write_packed, write_pairs


def shapes_of(split):
    return {label.shape for label in split.labels}


def test_mixed_formats_units_and_counts_all_come_out_at_unit_size(tmp_path):
    write_boxes(tmp_path / "boxes", 3)
    (tmp_path / "clouds").mkdir()
    for count in (300, 10_000):
        write_points(tmp_path / "clouds" / f"{count}.xyz", np.random.default_rng(0).random((count, 3)) + 4e6)
    (tmp_path / "README.txt").write_text("My shapes.")
    (tmp_path / "boxes" / "._box0.stl").write_bytes(b"resource fork")
    split = open_data(tmp_path, turn=False, views=1).split("all")
    assert [label.category for label in split.labels] == ["boxes"] * 3 + ["clouds"] * 2
    for partial, target in split:
        assert partial.shape == (2048, 3) and target.shape == (16384, 3)
        assert np.ptp(target, axis=0).max() == pytest.approx(1, abs=1e-5)
        np.testing.assert_allclose(target.max(axis=0), -target.min(axis=0), atol=1e-5)


@pytest.mark.parametrize("up", "xyz")
def test_the_up_axis_becomes_y_and_a_stray_vertex_is_ignored(tmp_path, up):
    tower = trimesh.creation.box([4 if axis == up else 1 for axis in "xyz"])
    trimesh.Trimesh([*tower.vertices, (50, 50, 50)], tower.faces, process=False).export(
        tmp_path / "tower.ply"
    )
    _, target = open_data(tmp_path, up=up, turn=False).split("all")[0]
    np.testing.assert_allclose(np.ptp(target, axis=0), [0.25, 1, 0.25], atol=1e-5)


@pytest.mark.parametrize(("up", "base"), [("z", -1), ("-z", 1)])
def test_the_sign_of_the_up_axis_says_which_end_is_the_top(tmp_path, up, base):
    trimesh.creation.cone(radius=0.3, height=1).export(tmp_path / "cone.ply")
    _, target = open_data(tmp_path, up=up, turn=False).split("all")[0]
    assert target[:, 1].mean() * base > 0.1  # A cone's area lies towards its base.


def test_a_tenth_is_held_out_unless_there_is_a_validation_folder(tmp_path):
    data = open_data(write_boxes(tmp_path / "train", 20).parent)
    assert (len(shapes_of(data.train)), len(shapes_of(data.val))) == (18, 2)
    assert not shapes_of(data.train) & shapes_of(data.val)
    write_boxes(tmp_path / "Validation", 3)
    data = open_data(tmp_path)
    assert (len(data.train), len(data.val)) == (20, 3 * 4)


def test_packed_meshes_keep_families_together(tmp_path):
    data = open_data(write_packed(tmp_path / "train.npz"), turn=False)
    assert shapes_of(data.val) in [{f"train{first}", f"train{first + 1}"} for first in (0, 2, 4)]
    assert np.ptp(data.split("all")[4 * 2][1], axis=0) == pytest.approx([1, 0.5, 0.3], abs=1e-3)
    write_packed(tmp_path / "val.npz")
    (tmp_path / "test.npz").write_bytes(b"PK cut short")
    data = open_data(tmp_path)
    assert len(data.train) == len(shapes_of(data.val)) == 6
    with pytest.raises(ValueError, match=r"test\.npz: it is not a whole"):
        data.split("test")


def test_pairs_are_moved_together_in_double_precision_and_padding_stays_padding(tmp_path):
    file = write_pairs(tmp_path) / "partial" / "part0" / "left.ply"
    write_points(file, np.concatenate([read_points(file), np.zeros((50, 3))]))
    split = open_data(tmp_path, target_points=700).split("all")
    assert [label.name for label in split.labels[:2]] == ["part0/left", "part0/right"]
    partial, target = split[0]
    scan = partial[partial.any(axis=1)]
    assert len(scan) == 140 and len(np.unique(target, axis=0)) == 700
    assert np.linalg.norm(scan[:, None] - target, axis=2).min(axis=1).max() < 1e-6


def test_a_pair_in_two_frames_or_without_its_other_half_is_named(tmp_path):
    file = write_pairs(tmp_path) / "partial" / "part1" / "left.ply"
    write_points(file, read_points(file) * 1000)
    with pytest.raises(ValueError, match=r"part1/left.*different frames or units"):
        open_data(tmp_path).split("all")[2]
    write_points(tmp_path / "complete" / "alone.npy", np.eye(3))
    with pytest.raises(ValueError, match=r"no scan of: alone\.npy"):
        open_data(tmp_path).split("all")


def test_a_wrong_folder_is_told_what_was_found_and_what_was_expected(tmp_path):
    (tmp_path / "photo.jpg").touch()
    with pytest.raises(ValueError, match=r"Found: photo\.jpg\. Expected PCN .* MVP .*\.obj"):
        open_data(tmp_path)
    with pytest.raises(ValueError, match="does not exist"):
        open_data(tmp_path / "typo")
    write_boxes(tmp_path / "chairs" / "test", 1)
    with pytest.raises(ValueError, match=r"splits or scans of their own.*chairs"):
        open_data(tmp_path)
    with pytest.raises(ValueError, match="no train split; it has: test"):
        open_data(tmp_path / "chairs").split("train")
    with pytest.raises(ValueError, match="needs two"):
        open_data(tmp_path / "chairs" / "test").split("train")


@pytest.mark.parametrize(
    ("folders", "message"),
    [(("input", "gt"), "pairs need partial/ and complete/"), (("train", "tram"), "a split or a category")],
)
def test_an_ambiguous_folder_is_not_guessed_at(tmp_path, folders, message):
    for name in folders:
        write_boxes(tmp_path / name, 2)
    with pytest.raises(ValueError, match=message):
        open_data(tmp_path)


def test_no_shape_is_left_out_in_silence(tmp_path):
    (write_boxes(tmp_path, 2) / "rigged.fbx").touch()
    with pytest.warns(UserWarning, match=r"rigged\.fbx"):
        open_data(tmp_path)
    (tmp_path / "rigged.fbx").rename(tmp_path / "empty.ply")
    with pytest.raises(ValueError, match=r"empty\.ply"):
        open_data(tmp_path).split("all")


def test_the_store_keeps_shapes_out_of_memory_and_removes_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    tracemalloc.start()
    store = ShapeStore(Shape(np.full((20_000, 3), number, np.float32), None) for number in range(100))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * 20_000 * 12
    assert (pickle.loads(pickle.dumps(store))[37].vertices == 37).all()
    del store
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_a_full_temporary_folder_is_named(tmp_path, monkeypatch):
    class Full(io.BytesIO):
        def write(self, contents):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", Full)
    with pytest.raises(ValueError, match=r"temporary folder .*TMPDIR.*No space"):
        open_data(write_boxes(tmp_path, 1)).split("all")


def test_an_epoch_visits_each_row_once_however_it_is_shared_or_resumed():
    whole = list(training_draws(10, 4, 7, range(5)))
    rows = [draw.row for batch in whole for draw in batch]
    assert sorted(rows[:10]) == sorted(rows[10:]) == list(range(10)) and rows[:10] != rows[10:]
    assert list(training_draws(10, 4, 7, range(3, 5))) == whole[3:]
    assert list(training_draws(10, 4, 7, range(5), rank=1, processes=2)) == [batch[1::2] for batch in whole]


def test_a_worker_loads_the_same_batches_and_reports_damage_in_one_line(tmp_path):
    split, cpu = open_data(write_pairs(tmp_path), target_points=64).split("all"), torch.device("cpu")
    draws = list(training_draws(len(split), 2, 0, range(3)))
    here, there = ([batch[1:] for batch in load_batches(split, draws, workers, cpu)] for workers in (0, 1))
    torch.testing.assert_close(here, there, rtol=0, atol=0)
    (tmp_path / "partial" / "part0" / "left.ply").write_text("ply")
    with pytest.raises(ValueError, match=r"\Acannot use sample part0/left[^\n]*\Z"):
        list(load_batches(split, [[Draw(0)]], 1, cpu))
