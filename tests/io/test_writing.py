from dataclasses import replace

import laspy
import numpy as np
import pytest
import trimesh
from numpy.testing import assert_allclose, assert_array_equal

from sumi_refiner import io
from sumi_refiner.geometry.axes import upright

rng = np.random.default_rng(0)
SURVEY = rng.normal(size=(50, 3)) + np.array([665_187, 5_648_349, 241])
CLOUD = io.Cloud(SURVEY, rng.integers(256, size=(50, 3), dtype=np.uint8), generated=np.arange(50) >= 30)
EXACT = [suffix for suffix in io.WRITE_SUFFIXES if suffix not in (".las", ".laz")]


@pytest.mark.parametrize("suffix", EXACT)
def test_points_and_colours_come_back_exactly(tmp_path, suffix):
    path = tmp_path / f"a{suffix.upper()}"
    for points in (SURVEY, SURVEY[:1], rng.normal(size=(9, 3)) * 1e-9):
        io.write_points(path, points)
        assert_array_equal(io.read_points(path), points)
    io.write_cloud(path, CLOUD)
    assert_array_equal(io.read_points(path), SURVEY)
    assert_array_equal(io.read_cloud(path).colours, None if suffix == ".npy" else CLOUD.colours)
    assert list(tmp_path.iterdir()) == [path]


def test_other_programs_find_the_mark_on_generated_points(tmp_path):
    readers = {
        "a.ply": lambda path: trimesh.load(path).metadata["_ply_raw"]["vertex"]["data"]["generated"],
        "a.pcd": lambda path: np.loadtxt(path, skiprows=11)[:, 3],
        "a.csv": lambda path: np.genfromtxt(path, delimiter=",", names=True)["generated"],
        "a.txt": lambda path: np.loadtxt(path)[:, -1],
        "a.npz": lambda path: np.load(path)["generated"],
        "a.laz": lambda path: np.array(laspy.read(path).synthetic),
    }
    for name, read_marks in readers.items():
        io.write_cloud(tmp_path / name, CLOUD)
        assert_array_equal(read_marks(tmp_path / name), CLOUD.generated)


def test_pcd_is_float32_when_the_scan_was(tmp_path):
    points = rng.normal(size=(50, 3))
    points[:30] = points[:30].astype(np.float32)
    io.write_cloud(tmp_path / "a.pcd", io.Cloud(points, generated=CLOUD.generated))
    assert b"SIZE 4 4 4 1\n" in (tmp_path / "a.pcd").read_bytes()
    assert_array_equal(io.read_points(tmp_path / "a.pcd")[:30], points[:30])


@pytest.mark.parametrize("suffix", [".ply", ".pcd"])
@pytest.mark.parametrize(
    ("points", "digits", "single"),
    [
        (SURVEY - SURVEY[0], "%.6f", True),
        ((SURVEY - SURVEY[0]) * 1000, "%.2f", True),
        (np.float32(SURVEY - SURVEY[0]) * 100, "%.10f", True),
        (np.float32(SURVEY - SURVEY[0]) * 100, "%.8g", True),
        ((SURVEY - SURVEY[0]) * 1000, "%.6f", False),
        (SURVEY, "%.3f", False),
        (SURVEY, "%.0f", False),  # float32 holds these, but not the points between them
    ],
)
def test_float32_unless_that_loses_a_digit_of_the_input(tmp_path, suffix, points, digits, single):
    np.savetxt(tmp_path / "a.xyz", points, digits)
    scan, path = io.read_cloud(tmp_path / "a.xyz"), tmp_path / f"b{suffix}"
    notes = io.write_cloud(path, scan.with_generated(scan.points * (1 + 1e-7)))
    assert (b"property float x" in path.read_bytes() or b"SIZE 4 4 4" in path.read_bytes()) == single
    assert any("float64" in note for note in notes) != single
    np.savetxt(tmp_path / "c.xyz", io.read_points(path)[:50], digits)
    assert (tmp_path / "c.xyz").read_text() == (tmp_path / "a.xyz").read_text()


@pytest.mark.parametrize("suffix", io.WRITE_SUFFIXES)
def test_a_write_that_runs_out_of_room_names_its_file(tmp_path, suffix):
    resource = pytest.importorskip("resource")
    limits, points = resource.getrlimit(resource.RLIMIT_FSIZE), rng.normal(size=(9000, 3))
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError) as failure:
            io.write_points(tmp_path / f"a{suffix}", points)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.filename == str(tmp_path / f"a{suffix}") and failure.value.strerror
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.las", "a.LAZ"])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e4])
def test_las_from_another_format_gets_the_finest_grid(tmp_path, name, scale):
    points = SURVEY * scale
    io.write_cloud(tmp_path / name, replace(CLOUD, points=points))
    cloud = io.read_cloud(tmp_path / name)
    assert cloud.las_header.are_points_compressed == (name == "a.LAZ")
    assert_allclose(cloud.points, points, rtol=0, atol=2e-9 * np.ptp(points, axis=0).max())
    assert_array_equal(cloud.byte_colours(), CLOUD.colours)


def test_las_keeps_its_grid_its_deep_colours_and_its_coordinate_system(tmp_path):
    header = laspy.LasHeader(point_format=7, version="1.4")
    header.scales, header.offsets, header.global_encoding.wkt = [0.001] * 3, [665_000, 5_648_000, 0], True
    header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr('PROJCS["a grid"]'))
    source = laspy.LasData(header)
    source.x, source.y, source.z = SURVEY.T
    source.red = np.arange(50) * 1001
    source.write(tmp_path / "a.las")

    io.write_cloud(tmp_path / "b.laz", io.read_cloud(tmp_path / "a.las"))
    copy = laspy.read(tmp_path / "b.laz")
    assert_array_equal(copy.xyz, source.xyz)
    assert_array_equal(copy.red, source.red)
    assert copy.header.global_encoding.wkt and copy.header.vlrs[0].string == 'PROJCS["a grid"]'


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
def test_truncated_las_is_refused(tmp_path, name):
    io.write_cloud(tmp_path / name, CLOUD)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-200])
    with pytest.raises(ValueError, match=r"truncated|damaged"):
        io.read_points(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "points", "cause"),
    [("a.stl", SURVEY, "end its name"), ("a.ply", SURVEY.T, r"\(N, 3\)"), ("a.las", SURVEY * np.nan, "NaN")],
)
def test_a_refused_write_leaves_the_old_file(tmp_path, name, points, cause):
    (tmp_path / name).write_text("old")
    with pytest.raises(ValueError, match=cause):
        io.write_points(tmp_path / name, points)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("up", ["x", "+y", "Z", "-x", "-y", "-z"])
def test_upright_turns_the_axis_to_y_without_mirroring(up):
    axis = np.eye(3)["xyz".index(up[-1].lower())] * (-1 if "-" in up else 1)
    assert_array_equal(axis @ upright(up), [0, 1, 0])
    assert np.linalg.det(upright(up)) == 1


@pytest.mark.parametrize("up", [(0, 0, 2), [3, -4, 0], np.array([1, 1, 1]), "0,-0.6,0.8"])
def test_upright_turns_a_vector_to_y(up):
    vector = np.array(up.split(",") if isinstance(up, str) else up, float)
    assert_allclose(vector @ upright(up), [0, np.linalg.norm(vector), 0], atol=1e-12)
    assert_allclose(upright(up) @ upright(up).T, np.eye(3), atol=1e-12)
    assert np.linalg.det(upright(up)) > 0
