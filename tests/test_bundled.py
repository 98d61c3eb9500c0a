"""What the bundled network does with shapes whose hidden side is beyond doubt."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from sumi_refiner import complete, complete_scans, io
from sumi_refiner.data.augment import block, joined
from sumi_refiner.data.scanner import Camera, depth_scan
from sumi_refiner.geometry.axes import camera_axes
from sumi_refiner.geometry.shape import surface_points
from sumi_refiner.weights import BUNDLED

CAMERA = Camera(azimuth=2.2, elevation=0.6)
LEGS = [block((0.08, 0.6, 0.08), (x, 0.3, z)) for x in (-0.4, 0.4) for z in (-0.25, 0.25)]
SHAPES = {
    "stool": joined([block((1, 0.25, 0.7), (0, 0.725, 0)), *LEGS]),
    "box": block((1, 0.6, 0.4), (0, 0, 0)),
    "can": block((0.6, 1, 0.6), (0, 0, 0), sides=48),
}
POSES = {
    "upright": (np.eye(3), 0),
    "camera": (camera_axes(*CAMERA[:2]).T * [1, -1, -1], [0, 0, CAMERA.distance]),
    "turned": (Rotation.from_rotvec([0.7, -1.4, 1.1]).as_matrix(), 30),
}
BOX_SCAN = depth_scan(SHAPES["box"], CAMERA).astype(np.float64)


def surface(name, count=40_000, seed=0):
    return surface_points(SHAPES[name], count, np.random.default_rng(seed)).astype(np.float64)


def distances(queries, points):
    return KDTree(points).query(queries)[0]


def test_the_weights_are_under_fifteen_megabytes():
    assert (BUNDLED / "model.safetensors").stat().st_size <= 15 * 10**6


@pytest.mark.parametrize("pose", POSES)
@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_seen_from_one_side_gets_its_other_sides_and_no_haze(name, pose, request):
    if (name, pose) == ("stool", "turned"):
        request.applymarker(pytest.mark.xfail(reason="a known miss: 5% of its new points are far off"))
    turn, shift = POSES[pose]
    scan, truth = (cloud @ turn + shift for cloud in (depth_scan(SHAPES[name], CAMERA), surface(name)))
    whole = complete(scan)
    assert (distances(truth, scan) < 0.03).mean() < 0.65 and (distances(truth, whole) < 0.03).mean() > 0.85
    assert (distances(whole[len(scan) :], truth) > 0.05).mean() < 0.03
    assert (distances(whole[len(scan) :], scan) < 0.009).mean() < 0.01


@pytest.mark.parametrize("name", ["box", "can"])
def test_a_hole_is_filled_and_a_whole_scan_is_left_alone(name):
    whole = surface(name)
    scan = whole[np.linalg.norm(whole - whole[5000], axis=1) > 0.12]
    added, lost = complete(scan)[len(scan) :], whole[np.linalg.norm(whole - whole[5000], axis=1) < 0.11]
    assert len(added) == pytest.approx(len(whole) - len(scan), rel=0.4)
    assert np.quantile(distances(lost, added), 0.95) < 0.02 and np.median(distances(added, whole)) < 0.007
    assert len(complete(whole)) < 1.01 * len(whole)


def test_a_result_has_outward_normals_confidence_and_the_scans_colours():
    colours = np.where(BOX_SCAN[:, :1] > 0, np.uint8([200, 0, 0]), np.uint8([0, 0, 200]))
    result, other = complete_scans([io.Cloud(BOX_SCAN, colours), 1000 * BOX_SCAN + 5])
    assert_array_equal(result.points, complete(BOX_SCAN))
    assert_allclose(other.points, 1000 * result.points + 5, atol=1e-6)
    assert_array_equal(result.generated, np.arange(len(result.points)) >= len(BOX_SCAN))
    assert (result.confidence[~result.generated] == 1).all() and (np.diff(result.confidence) <= 0).all()
    assert result.confidence.min() > 0.3 and result.notes == () and result.up.tolist() == [0, 1, 0]

    face = np.abs(result.points / [1, 0.6, 0.4]).argmax(axis=1)
    outwards = np.take_along_axis(result.normals * np.sign(result.points), face[:, None], axis=1)
    assert_allclose(np.linalg.norm(result.normals, axis=1), 1, atol=1e-4)
    assert (outwards > 0).mean() > 0.98 and np.median(outwards) > 0.99
    is_red, x = result.cloud.colours[:, 0] > 100, result.points[:, 0]
    assert is_red[x > 0.2].mean() > 0.95 and is_red[x < -0.2].mean() < 0.05


def test_samples_differ_where_the_scan_leaves_room_and_agree_where_it_does_not():
    def disagreement(scan):
        first, *others = (complete(scan, sample=True, seed=seed)[len(scan) :] for seed in range(4))
        return np.mean([distances(other, first).mean() for other in others])

    from_the_front = depth_scan(SHAPES["box"], Camera(0, 0))
    assert disagreement(from_the_front) > 2 * disagreement(BOX_SCAN)
    assert "too little" in complete_scans([from_the_front])[0].notes[0]


def test_each_scan_may_have_its_own_sensor():
    position = CAMERA.distance * camera_axes(*CAMERA[:2])[2]
    right, opposite = complete_scans([BOX_SCAN] * 2, sensor=[position, -position])
    assert opposite.generated.sum() < 0.5 * right.generated.sum()
    with pytest.raises(ValueError, match="one for each of 1 scans"):
        complete_scans([BOX_SCAN], sensor=[position, -position])
    with pytest.raises(ValueError, match=r"pass \[scan\]"):
        complete_scans(BOX_SCAN)


@pytest.mark.parametrize("measured", [4, 5, 20])
def test_a_handful_of_points_still_gets_its_count(measured):
    (result,) = complete_scans([BOX_SCAN[:: len(BOX_SCAN) // measured][:measured]], count=50)
    assert (
        result.generated.sum() == 50
        and np.isfinite(result.normals).all()
        and "rough guess" in result.notes[0]
    )


def test_a_real_scan_of_a_carton_gets_its_far_walls(shared_data):
    scan = io.read_points(shared_data / "scans" / "pcl_milk_color.pcd")
    generated = complete(scan)[len(scan) :]
    gaps = distances(generated, scan)
    # The carton is 0.1 wide and the camera is at the origin, so the far corner is about 0.1 from the scan.
    assert (gaps > 0.03).mean() > 0.3 and 0.07 < gaps.max() < 0.13
    assert np.linalg.norm(generated[gaps > 0.03], axis=1).mean() > np.linalg.norm(scan, axis=1).mean() + 0.04
