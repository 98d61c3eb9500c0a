"""What we write, others read. The libraries that are not in the dev extra are used where they are there."""

import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose, assert_array_equal

from sumi_refiner import io

rng = np.random.default_rng(0)
NORMALS = np.eye(3)[rng.integers(3, size=30)]
TRIANGLES = np.arange(30).reshape(-1, 3)


@pytest.fixture(params=[0, 5e6], ids=["float32", "float64"])
def cloud(request):
    points = (rng.normal(size=(30, 3)) + request.param).round(3)
    fields = dict(zip(("nx", "ny", "nz"), NORMALS.T, strict=True)) | {
        "intensity": np.arange(30),
        "t": 1e9 + rng.random(30),
    }
    colours = rng.integers(256, size=(30, 3), dtype=np.uint8)
    return io.Cloud(points, colours, TRIANGLES, np.arange(30) > 20, fields=fields, decimal=True)


def written(cloud, path):
    io.write_cloud(path, cloud)
    return str(path)


@pytest.mark.parametrize("suffix", [".ply", ".pcd"])
def test_open3d(cloud, tmp_path, suffix):
    open3d = pytest.importorskip("open3d")
    path = written(cloud, tmp_path / f"a{suffix}")
    legacy, tensor = open3d.io.read_point_cloud(path), open3d.t.io.read_point_cloud(path)
    for held in (legacy, tensor):
        assert_allclose(io.as_points(held), cloud.points, rtol=0, atol=1e-6)
    assert_allclose(np.asarray(legacy.colors) * 255, cloud.colours)
    assert_array_equal(np.asarray(legacy.normals), NORMALS)
    assert_array_equal(tensor.point["generated"].numpy().ravel(), cloud.generated)
    if suffix == ".ply":
        for mesh in (open3d.io.read_triangle_mesh(path), open3d.t.io.read_triangle_mesh(path)):
            assert_array_equal(io.objects.points_and_triangles(mesh)[1], TRIANGLES)


def test_trimesh(cloud, tmp_path):
    mesh = trimesh.load(written(cloud, tmp_path / "a.ply"), process=False)
    assert_allclose(mesh.vertices, cloud.points, rtol=0, atol=1e-6)
    assert_array_equal(mesh.faces, TRIANGLES)
    assert_array_equal(mesh.visual.vertex_colors[:, :3], cloud.colours)


def test_plyfile(cloud, tmp_path):
    vertex = pytest.importorskip("plyfile").PlyData.read(written(cloud, tmp_path / "a.ply"))["vertex"]
    assert_allclose(io.as_points(vertex.data), cloud.points, rtol=0, atol=1e-6)
    for name, values in cloud.fields.items():
        assert_array_equal(vertex[name], values)


def test_pypcd4(cloud, tmp_path):
    rows = pytest.importorskip("pypcd4").PointCloud.from_path(written(cloud, tmp_path / "a.pcd")).pc_data
    assert_allclose(io.as_points(rows), cloud.points, rtol=0, atol=1e-6)
    assert_array_equal(rows["normal_y"], NORMALS[:, 1])
    assert_array_equal(rows["t"], cloud.fields["t"])
