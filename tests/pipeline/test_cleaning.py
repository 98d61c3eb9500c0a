import numpy as np
import pytest
import trimesh
from numpy.testing import assert_array_equal

from sumi_refiner.data.simulate import demo_scan
from sumi_refiner.io import Cloud
from sumi_refiner.pipeline import prepare


def ball(count, radius=0.5, centre=(0, 0, 0), seed=0):
    directions = np.random.default_rng(seed).normal(size=(count, 3))
    return directions / np.linalg.norm(directions, axis=1, keepdims=True) * radius + centre


def pole(count, length):
    return np.linspace([0, -0.5, 0], [0, -0.5 - length, 0], count)


@pytest.mark.parametrize("count", [300, 2000, 50_000])
@pytest.mark.parametrize("distance", [4, 100, 1e30])
def test_far_points_are_set_aside(count, distance):
    scan = prepare(Cloud(np.r_[ball(count), ball(count // 30, distance, seed=1)]))
    assert_array_equal(np.flatnonzero(scan.stray), np.arange(count, count + count // 30))
    assert scan.size == pytest.approx(1, abs=0.05)


def test_a_far_clump_is_set_aside():
    assert prepare(Cloud(np.r_[ball(2000), ball(100, 0.05, (9, 0, 0))])).stray.sum() == 100


@pytest.mark.parametrize(
    "points",
    [
        np.r_[ball(2000), pole(60, 6)],
        np.r_[ball(2000), ball(12, 0.03, (0, 2, 0))],
        np.r_[ball(300), [[0, 1.8, 0]]],
        demo_scan(),
        demo_scan()[::25],
    ],
    ids=["long pole", "detached part", "one point of a part in a sparse scan", "armchair", "sparse armchair"],
)
def test_thin_and_detached_parts_stay(points):
    assert not prepare(Cloud(points)).stray.any()


@pytest.mark.parametrize("centre", [(0, 0, 0), (0.5, 0, 0), (40, 0, 0)])
def test_padding_and_non_finite_rows_change_nothing(centre):
    clean = ball(500, centre=centre)
    dirty = np.r_[clean[:9], [[np.nan, 0, 0], [1, np.inf, 1]], clean[9:], np.zeros((1500, 3))]
    scan = prepare(Cloud(dirty))
    assert (scan.non_finite, scan.padding) == (2, 1500)
    assert_array_equal(scan.measured.points, clean)
    assert_array_equal(scan.sample, prepare(Cloud(clean)).sample)


@pytest.mark.parametrize("copies", [1, 3])
def test_a_measured_point_at_the_origin_is_not_padding(copies):
    points = np.tile(np.r_[ball(200, centre=(0.5, 0, 0)), np.zeros((1, 3))], (copies, 1))
    assert_array_equal(prepare(Cloud(points)).measured.points, points)


def test_a_mesh_is_seen_by_its_surface():
    square = np.array([[0, 0, 0], [4, 0, 0], [4, 4, 0], [0, 4, 0.0]])
    scan = prepare(Cloud(square, triangles=np.array([[0, 1, 2], [0, 2, 3]])))
    counts = np.histogram2d(*scan.restore(scan.sample)[:, :2].T, bins=2, range=[[0, 4]] * 2)[0]
    assert counts.min() > 0.2 * len(scan.sample)
    assert_array_equal(scan.measured.points, square)


def depth_mesh(side=40):
    """A bump seen by a depth camera, as a grid of vertices and their triangles."""
    x, y = np.mgrid[:side, :side].reshape(2, -1) / side
    corner = np.arange(side**2).reshape(side, side)[:-1, :-1].reshape(-1, 1)
    faces = np.r_[corner + np.array([0, 1, side]), corner + np.array([1, side + 1, side])]
    return np.c_[x, y, 1 + np.sin(3 * x) * np.sin(3 * y) / 3], faces


FAR = np.array([[9, 0, 9], [11, 0, 9], [9, 2, 9], [11, 2, 11.0]])


@pytest.mark.parametrize(
    "far_faces",
    [
        [[0, 1, 2], [1, 2, 3]],
        [[0, 1, -1], [1, 2, 3]],
        [[0, 1, 2], [1, 2, 3], [0, 1, 3], [0, 2, 3]],
    ],
    ids=["apart", "joined to the scan", "a solid apart"],
)
@pytest.mark.parametrize("meshed", [True, False])
def test_far_faces_are_set_aside(far_faces, meshed):
    points, faces = depth_mesh()
    triangles = np.r_[faces[: None if meshed else 0], np.array(far_faces) + len(points)]
    scan = prepare(Cloud(np.r_[points, FAR], triangles=triangles))
    assert_array_equal(np.flatnonzero(scan.stray), len(points) + np.arange(4))
    assert scan.size == pytest.approx(1, abs=0.05)
    assert_array_equal(scan.measured.triangles, triangles)


def test_a_mesh_loses_its_padding_and_hides_its_spikes():
    points, faces = depth_mesh()
    points[820, 2] = 12
    scan = prepare(Cloud(np.r_[np.zeros((500, 3)), points], triangles=faces + 500))
    assert scan.padding == 500 and np.flatnonzero(scan.stray).tolist() == [820]
    assert scan.size == pytest.approx(1, abs=0.05)


def test_a_plain_part_of_a_modelled_solid_is_not_stray():
    lamp = trimesh.creation.icosphere(3, radius=0.1) + trimesh.creation.box(
        bounds=[[0, -2, 0], [0.03, 0, 0.03]]
    )
    for points, triangles in [(lamp.vertices, lamp.faces), (lamp.triangles, np.arange(lamp.faces.size))]:
        scan = prepare(Cloud(np.reshape(points, (-1, 3)), triangles=np.reshape(triangles, (-1, 3))))
        assert not scan.stray.any() and scan.size == pytest.approx(2.1, abs=0.05)


def test_generated_and_withheld_points_are_kept_but_not_shown():
    points = np.r_[ball(500), ball(200, centre=(1, 0, 0))]
    marks = np.arange(700) >= 500
    for cloud in [Cloud(points, generated=marks), Cloud(points, fields={"withheld": marks})]:
        scan = prepare(cloud)
        assert_array_equal(scan.measured.points, points)
        assert_array_equal(scan.sample, prepare(Cloud(points[:500])).sample)
    assert len(prepare(Cloud(points, generated=np.ones(700, bool))).sample) == 700
