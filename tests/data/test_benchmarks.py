import pickle
import shutil
from collections import Counter

import h5py
import numpy as np
import pytest

from benchmarks.small_sets import (
    write_kitti,
    write_mvp,
    write_pcd,
    write_pcn,
    write_projected,
    write_shapenet,
)
from sumi_refiner.data import open_data
from sumi_refiner.io import read_points


def rows_as_set(points):
    return set(map(tuple, points.tolist()))


@pytest.fixture
def pcn(tmp_path):
    return write_pcn(tmp_path, categories=2, shapes=2, points=512)


@pytest.fixture
def shapenet(tmp_path):
    return write_shapenet(tmp_path, points=256)


def test_pcn_gives_the_stored_points_padded_with_zeros_with_or_without_its_index(pcn):
    test = open_data(pcn).test
    assert [label.category for label in test.labels] == ["airplane", "airplane", "cabinet", "cabinet"]
    partial, target = test[2]
    scan = read_points(pcn / "test" / "partial" / f"{test.labels[2].name}.pcd")
    assert partial.shape == (2048, 3) and not partial[len(scan) :].any()
    assert rows_as_set(partial[: len(scan)]) == rows_as_set(scan)
    np.testing.assert_array_equal(
        target, read_points(pcn / "test" / "complete" / f"{test.labels[2].shape}.pcd")
    )
    (pcn / "PCN.json").unlink()
    assert open_data(pcn).test.labels == test.labels


def test_pcn_trains_on_all_eight_views_and_mirrors_both_clouds_alike(pcn):
    train = open_data(pcn).train
    stored = read_points(pcn / "train" / "complete" / f"{train.labels[0].shape}.pcd")
    mirrors, views = Counter(), set()
    for seed in range(200):
        partial, target = train.sample(0, np.random.default_rng(seed))
        mirror, scan = target[0] / stored[0], partial[partial.any(axis=1)]
        assert rows_as_set(scan) <= rows_as_set(target)
        mirrors[tuple(mirror)] += 1
        views.add(frozenset(rows_as_set(scan * mirror)))
    assert set(mirrors) == {(x, 1, z) for x in (1, -1) for z in (1, -1)} and min(mirrors.values()) > 30
    assert len(views) == 8


def test_pcn_names_a_shape_that_is_cut_short_or_gone(pcn):
    shape = open_data(pcn).test.labels[1].shape
    file = pcn / "test" / "complete" / f"{shape}.pcd"
    write_pcd(file, read_points(file)[:100], "ascii")
    with pytest.raises(ValueError, match=f"{shape}.pcd has 100 points"):
        open_data(pcn).test[1]
    file.unlink()
    with pytest.raises(ValueError, match=rf"{shape}[/\\]00.pcd has no complete shape"):
        open_data(pcn).split("test")
    shutil.rmtree(pcn / "test" / "partial" / shape)
    with pytest.raises(ValueError, match=f"PCN.json lists shapes .* lacks: {shape}"):
        open_data(pcn).split("test")


def test_one_split_of_pcn_is_not_taken_for_own_pairs(pcn):
    with pytest.raises(ValueError, match="one split of PCN"):
        open_data(pcn / "test")


def plain_crop(cloud, viewpoint, removed, count):
    rest = cloud[np.argsort(np.linalg.norm(cloud - viewpoint, axis=1))[removed:]]
    chosen = [0]
    while len(chosen) < count:
        chosen.append(np.linalg.norm(rest[:, None] - rest[chosen], axis=2).min(axis=1).argmax())
    return rest[chosen]


def test_shapenet_is_tested_from_eight_corners_at_three_difficulties(shapenet):
    test = open_data(shapenet / "ShapeNet-Unseen21").test
    assert Counter(label.difficulty for label in test.labels) == {"S": 8, "M": 8, "H": 8}
    assert {label.category for label in test.labels} == {"bag"}
    cloud = np.load(shapenet / "shapenet_pc" / f"{test.labels[0].shape}.npy")
    cloud -= cloud.mean(axis=0)
    cloud /= np.linalg.norm(cloud, axis=1).max()
    for row, viewpoint, removed in [(0, (1, 1, 1), 64), (11, (1, -1, -1), 128), (23, (-1, -1, -1), 192)]:
        partial, target = test[row]
        np.testing.assert_allclose(target, cloud, atol=1e-6)
        np.testing.assert_allclose(partial, plain_crop(cloud, viewpoint, removed, 64), atol=1e-6)


def test_shapenet_trains_on_fresh_crops_and_validates_on_shapes_held_out_of_train(shapenet):
    data = open_data(shapenet / "ShapeNet-34")
    train, val = ({label.shape for label in split.labels} for split in (data.train, data.val))
    listed = (shapenet / "ShapeNet-34" / "train.txt").read_text().replace(".npy", "").split()
    assert len(val) == 1 and sorted([*train, *val]) == sorted(listed)
    (first, target), (second, _) = (data.train.sample(0, np.random.default_rng(seed)) for seed in (0, 1))
    assert len(rows_as_set(first)) == 64 and rows_as_set(first) < rows_as_set(target)
    assert rows_as_set(first) != rows_as_set(second)


def test_shapenet_asks_which_benchmark_is_meant_and_for_its_lists(shapenet):
    with pytest.raises(ValueError, match=r"several benchmarks.*ShapeNet-34.*ShapeNet-55.*Unseen21"):
        open_data(shapenet)
    for name in ("ShapeNet-34", "ShapeNet-Unseen21"):
        shutil.rmtree(shapenet / name)
    assert open_data(shapenet).protocol.name == "ShapeNet-55"
    shutil.rmtree(shapenet / "ShapeNet-55")
    with pytest.raises(ValueError, match=r"not the lists.*Found: shapenet_pc/"):
        open_data(shapenet / "shapenet_pc")


@pytest.mark.parametrize("content", [b"", b"\x93NUMPY\x01", pickle.dumps([1, 2, 3])])
def test_shapenet_names_a_damaged_cloud(shapenet, content):
    test = open_data(shapenet / "ShapeNet-55").test
    (shapenet / "shapenet_pc" / f"{test.labels[30].shape}.npy").write_bytes(content)
    with pytest.raises(ValueError, match=test.labels[30].shape):
        test[30]


def test_mvp_has_all_sixteen_categories_at_the_density_asked_for(tmp_path):
    write_mvp(tmp_path, labels=tuple(range(16)), scan_points=16)
    test = open_data(tmp_path, target_points=4096).test
    counts = Counter(label.category for label in test.labels)
    assert len(counts) == 16 and set(counts.values()) == {26}
    row = 9 * 26 + 25
    assert test.labels[row].category == "bench"
    with (
        h5py.File(tmp_path / "mvp_test_input.h5") as scans,
        h5py.File(tmp_path / "mvp_test_gt_4096pts.h5") as shapes,
    ):
        expected = scans["novel_incomplete_pcds"][26 + 25], shapes["novel_complete_pcds"][1]
    for split in (test, pickle.loads(pickle.dumps(test))):  # A spawned worker gets a pickled copy.
        np.testing.assert_equal(split[row], expected)
    assert len(open_data(tmp_path).test[0][1]) == 2048
    with pytest.raises(ValueError, match="at 2048, 4096 points, not at 8192"):
        open_data(tmp_path, target_points=8192)


def test_the_mvp_challenge_holds_out_whole_shapes_and_names_a_damaged_scan(tmp_path):
    write_mvp(tmp_path, scan_points=16, challenge=True)
    with h5py.File(tmp_path / "MVP_Test_CP.h5", "r+") as file:
        file["incomplete_pcds"][40, 3] = np.nan
    data = open_data(tmp_path)
    assert (len(data.train), len(data.val), len(data.test)) == (78, 26, 104)
    assert not {label.shape for label in data.train.labels} & {label.shape for label in data.val.labels}
    with pytest.raises(ValueError, match=r"sample 40 of the test split.*not finite"):
        data.test[40]


def test_mvp_without_its_novel_categories_is_refused(tmp_path):
    write_mvp(tmp_path, scan_points=16)
    with h5py.File(tmp_path / "mvp_test_input.h5", "r+") as file:
        del file["novel_incomplete_pcds"]
    with pytest.raises(ValueError, match="expected incomplete_pcds, novel_incomplete_pcds"):
        open_data(tmp_path).split("test")


def test_projected_shapenet_scores_view_0_as_stored_and_trains_on_all_16(tmp_path):
    lists = write_projected(tmp_path, points=256)
    data = open_data(tmp_path, augment=False)
    label, (partial, target) = data.test.labels[2], data.test[2]
    scan = read_points(tmp_path / "projected_partial_noise" / label.shape / "models/0.pcd")
    assert (label.category, data.protocol.metric, len(partial)) == ("chair", "cd_l1", 2048)
    assert rows_as_set(partial) == rows_as_set(scan) | {(0, 0, 0)}
    np.testing.assert_array_equal(target, np.load(tmp_path / (lists / "test.txt").read_text().split()[2]))
    rng = np.random.default_rng(0)
    assert len({frozenset(rows_as_set(data.train.sample(0, rng)[0][:60])) for _ in range(120)}) == 16
    shutil.rmtree(tmp_path / "projected_partial_noise")
    with pytest.raises(ValueError, match=r"scans belong in .*projected_partial_noise"):
        open_data(lists)


def test_kitti_puts_a_car_into_the_frame_of_its_box(tmp_path):
    (tmp_path / "bboxes").mkdir()
    # Four metres long, heading along +y, and centred on (10, 20, 1).
    corners = [(x, y, z) for z in (0, 2) for x, y in ((9, 18), (11, 18), (11, 22), (9, 22))]
    np.savetxt(tmp_path / "bboxes/frame_3_car_1.txt", corners)
    write_pcd(tmp_path / "cars/frame_3_car_1.pcd", np.array([[10, 22, 1], [10, 20, 2], [9, 20, 1]]), "ascii")
    partial, _ = open_data(tmp_path).test[0]
    assert rows_as_set(partial) == {(0.5, 0, 0), (0, 0.25, 0), (0, 0, 0.25), (0, 0, 0)}
    np.savetxt(tmp_path / "bboxes/frame_3_car_1.txt", corners[:4])
    with pytest.raises(ValueError, match=r"frame_3_car_1\.txt should hold .* eight corners"):
        open_data(tmp_path).test[0]


def test_kitti_follows_its_index_and_has_nothing_to_train_on(tmp_path):
    (write_kitti(tmp_path) / "cars/frame_9_car_0.pcd").unlink()
    with pytest.raises(ValueError, match=r"KITTI\.json lists scans .* lacks: frame_9_car_0"):
        open_data(tmp_path).split("test")
    with pytest.raises(ValueError, match="no train split"):
        open_data(tmp_path).split("train")
