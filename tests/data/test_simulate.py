import numpy as np
import pytest

from sumi_refiner.data.augment import block, joined, varied_shape
from sumi_refiner.data.scanner import Camera, depth_scan
from sumi_refiner.data.simulate import simulate_pair
from sumi_refiner.geometry.shape import Shape, surface_points, unit_shape

BOX = joined([block((1, 0.5, 0.25), (0, 0, 0))])
CLOUD = Shape(surface_points(BOX, 20000, np.random.default_rng(0)), None)


def test_points_fall_on_faces_in_proportion_to_their_area():
    on_face = np.isclose(np.abs(CLOUD.vertices), [0.5, 0.25, 0.125], atol=1e-6)
    assert on_face.any(axis=1).all()
    np.testing.assert_allclose(on_face.mean(axis=0), np.array([1, 2, 4]) / 7, atol=0.005)
    np.testing.assert_allclose(CLOUD.vertices.mean(axis=0), 0, atol=0.005)


def test_a_camera_in_front_sees_the_front_face_on_its_pixel_grid():
    scan = depth_scan(BOX, Camera(azimuth=0, elevation=0, distance=2.125, pixel=0.010625))
    np.testing.assert_allclose(scan[:, 2], 0.125, atol=1e-6)
    assert len(scan) == pytest.approx(100 * 50, rel=0.04)


def test_a_cloud_hides_its_own_back():
    scan = depth_scan(CLOUD, Camera(azimuth=0, elevation=0))
    assert (scan[:, 2] < 0).mean() < 0.02
    assert np.isclose(scan[:, 2], 0.125).sum() > 0.95 * np.isclose(CLOUD.vertices[:, 2], 0.125).sum()


@pytest.mark.parametrize(
    "shape", [BOX, CLOUD, unit_shape(np.eye(3), None), unit_shape(np.eye(3), np.array([[0, 1, 2]]))]
)
def test_an_augmented_scan_lies_on_its_target(shape):
    for seed in range(40):
        scan, target = simulate_pair(
            [shape], 0, np.random.default_rng(seed), target_points=4096, augment=True
        )
        assert (scan.shape, target.shape, scan.dtype, target.dtype) == ((2048, 3), (4096, 3), "f4", "f4")
        measured = scan[scan.any(axis=1)][:20]
        assert np.linalg.norm(measured[:, None] - target, axis=2).min(axis=1).mean() < 0.035


def test_varied_shapes_have_unit_size():
    for seed in range(100):
        vertices = varied_shape([BOX], 0, np.random.default_rng(seed)).vertices
        assert np.ptp(vertices, axis=0).max() == pytest.approx(1)


def test_a_shape_without_extent_is_refused():
    with pytest.raises(ValueError, match="no finite extent"):
        unit_shape(np.ones((5, 3)), None)
