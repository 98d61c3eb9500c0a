import numpy as np
import pytest

from sumi_refiner import complete_scans
from sumi_refiner.data.augment import block, joined, revolved
from sumi_refiner.data.scanner import Camera, depth_scan
from sumi_refiner.geometry.axes import camera_axes


def test_a_frame_of_a_box_and_a_can_gives_their_meshes():
    pytest.importorskip("open3d")
    from examples.depth_frame import objects_on_table, watertight_mesh

    box, can = block((0.2, 0.12, 0.1), (-0.15, 0.06, 0)), block((0.1, 0.15, 0.1), (0.2, 0.075, 0), sides=48)
    scene = joined([block((1, 0.002, 0.7), (0, -0.001, 0)), box, can])
    camera = Camera(azimuth=0.5, elevation=0.7, distance=1.0, pixel=0.002)
    frame = depth_scan(scene, camera) @ (camera_axes(*camera[:2]).T * [1, -1, -1]) + [0, 0, 1]

    scans, up = objects_on_table(frame)
    litres = []
    for result in complete_scans(scans, up=up, sensor=(0, 0, 0)):
        mesh = watertight_mesh(result)
        assert mesh.is_edge_manifold(allow_boundary_edges=False)
        litres.append(1000 * np.linalg.det(np.asarray(mesh.vertices)[np.asarray(mesh.triangles)]).sum() / 6)
    assert sorted(litres) == pytest.approx([np.pi * 0.25 * 1.5, 2.4], rel=0.12)


def test_a_cups_mesh_is_hollow():
    pytest.importorskip("open3d")
    from examples.depth_frame import watertight_mesh

    radii, heights = np.array([0, 0.4, 0.4, 0.39, 0.39, 0]), np.array([-0.5, -0.5, 0.5, 0.5, -0.49, -0.49])
    (result,) = complete_scans([depth_scan(revolved(radii, heights, 48), Camera(0.5, 1.1))], up="y")
    vertices = np.asarray(watertight_mesh(result).vertices)
    on_axis = vertices[np.linalg.norm(vertices[:, ::2], axis=1) < 0.25]
    assert (
        len(on_axis) and on_axis[:, 1].max() < -0.3 and vertices[:, 1].max() == pytest.approx(0.5, abs=0.08)
    )
