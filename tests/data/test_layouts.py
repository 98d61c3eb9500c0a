import shutil

import numpy as np
import pytest
import trimesh

from benchmarks.small_sets import box_points, write_mvp, write_pcd, write_pcn, write_shapenet
from sumi_refiner.data import open_data
from sumi_refiner.io import read_points, write_points
from tests.data.own_files import write_boxes, write_pairs

RNG = np.random.default_rng(0)
LAYOUTS = {
    "pcn": lambda root: write_pcn(root, categories=1, points=512),
    "shapenet": lambda root: write_shapenet(root, points=64) / "ShapeNet-34",
    "mvp": lambda root: write_mvp(root, labels=(0, 8), densities=(2048,), scan_points=8),
    "pairs": write_pairs,
}


@pytest.mark.parametrize(
    ("layout", "refused"),
    [
        ("pcn", {"up": "z", "turn": True, "views": 2, "target_points": 99}),
        ("shapenet", {"up": "z", "turn": True, "views": 2, "target_points": 99, "scan_points": 99}),
        ("mvp", {"up": "z", "turn": True, "views": 2, "scan_points": 99, "augment": True}),
        ("pairs", {"turn": True, "views": 2, "augment": True}),
    ],
)
def test_an_option_is_followed_or_refused(tmp_path, layout, refused):
    root = LAYOUTS[layout](tmp_path)
    open_data(root, up="y", turn=False, augment=False)  # These describe such data as it is.
    for name, value in refused.items():
        with pytest.raises(ValueError, match=f"{name}={value} cannot be followed"):
            open_data(root, **{name: value})


def test_pcn_is_not_mirrored_without_augmentation(tmp_path):
    train = open_data(LAYOUTS["pcn"](tmp_path), augment=False).train
    assert all((train.sample(0, np.random.default_rng(seed))[1] == train[0][1]).all() for seed in range(8))


@pytest.mark.parametrize("centre", [(0, 0, 0), (0, 250, 0), (500, 250, 350)])
@pytest.mark.parametrize(
    "move",
    [
        lambda scan: scan / 1000,
        lambda scan: scan / 25.4,
        lambda scan: scan / 10,
        lambda scan: scan * 2.54,
        lambda scan: scan + 200,
    ],
)
def test_a_scan_in_another_unit_or_place_is_refused(tmp_path, centre, move):
    box = trimesh.creation.box([1000, 500, 700]).apply_translation(centre)
    points = trimesh.sample.sample_surface(box, 600, seed=0)[0]
    scan = points[(points - centre) @ [1, 1, 1] > 0] + RNG.normal(0, 8, 3)
    for name in ("partial", "complete"):
        (tmp_path / name).mkdir()
    box.export(tmp_path / "complete" / "box.stl")
    write_points(tmp_path / "partial" / "box.npy", scan)
    open_data(tmp_path).split("all")[0]
    write_points(tmp_path / "partial" / "box.npy", move(scan))
    with pytest.raises(ValueError, match=r"sample box .*different frames or units"):
        open_data(tmp_path).split("all")[0]


def test_pairs_in_pcns_layout_must_share_a_unit_too(tmp_path):
    test = open_data(LAYOUTS["pcn"](tmp_path)).test
    file = tmp_path / "test" / "partial" / f"{test.labels[0].name}.pcd"
    write_pcd(file, read_points(file) / 1000, "binary")
    with pytest.raises(ValueError, match="different frames or units"):
        test[0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["cars/frame_0_car_1.pcd"], "KITTI"),
        (["cars/a.pcd", "bboxes/a.txt"], "no known layout: bboxes/"),
        (["scans/a.ply", "gt/a.ply"], "no known layout: gt/"),
        (["chairs/a.ply", "chairs_partial/a.ply"], "no known layout: chairs_partial/"),
        (["chairs/a.ply", "predictions/a.ply"], "no known layout: predictions/"),
    ],
)
def test_scans_and_labels_do_not_pass_for_categories(tmp_path, files, message):
    for file in files:
        (tmp_path / file).parent.mkdir()
        write_points(tmp_path / file, box_points(RNG, 300))
    with pytest.raises(ValueError, match=message):
        open_data(tmp_path)


@pytest.mark.parametrize("shapes", [3, 70])
def test_a_list_of_sizes_is_no_shape(tmp_path, shapes):
    np.savetxt(write_boxes(tmp_path, shapes) / "sizes.csv", RNG.random((shapes, 3)), delimiter=",")
    with pytest.raises(ValueError, match=r"sizes\.csv .*no complete shape"):
        open_data(tmp_path).split("all")
    write_points(tmp_path / "sizes.csv", box_points(RNG, 300))
    assert len(open_data(tmp_path, views=1).split("all")) == shapes + 1


@pytest.mark.parametrize("write", [write_pairs, write_boxes])
def test_a_test_split_without_truth_is_refused_only_when_it_is_opened(tmp_path, write):
    write(tmp_path / "train")
    shutil.rmtree(write_pairs(tmp_path / "test") / "complete")
    data = open_data(tmp_path)
    assert len(data.train) > 0 and len(data.val) > 0
    with pytest.raises(ValueError, match=r"pairs need partial/ and complete/|holds scans"):
        data.split("test")


def test_padding_is_no_part_of_a_complete_cloud(tmp_path):
    write_points(tmp_path / "far.npy", np.concatenate([box_points(RNG, 200) + 50, np.zeros((56, 3))]))
    _, target = open_data(tmp_path, turn=False, target_points=200).split("all")[0]
    assert np.ptp(target, axis=0).max() == pytest.approx(1) and target.std() > 0.1
    assert len(np.unique(target, axis=0)) == 200
