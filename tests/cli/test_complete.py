import sys
from pathlib import Path

import laspy
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sumi_refiner import complete, io, view
from sumi_refiner.cli import main
from tests.io.samples import FILES
from tests.networks import box_corner, disturbed, small_model

SCAN = box_corner(300)[0].double().numpy() * 40 + 1000
COLOURS = np.random.default_rng(0).integers(256, size=(300, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    disturbed(small_model(frame="scan")).save_pretrained(folder)
    return folder


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, model):
    """Run a command line in a folder that holds scan.ply; return its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    io.write_cloud("scan.ply", io.Cloud(SCAN, COLOURS))

    def run(line):
        command, *arguments = line.split(" ")
        with pytest.raises(SystemExit) as stop:
            main(
                [command, *(["--model", str(model), "--device", "cpu"] * (command == "complete")), *arguments]
            )
        return stop.value.code, *capsys.readouterr()

    return run


def test_one_file_and_one_command_give_a_result_at_a_printed_path(run, model):
    status, printed, errors = run("complete scan.ply")
    assert (status, errors) == (0, "")
    assert printed == "wrote scan-completed.ply: 300 measured points, then 128 generated points\n"
    result = io.read_cloud("scan-completed.ply")
    assert_array_equal(result.points[:300], SCAN)
    assert_allclose(result.points, complete(SCAN, model=model), rtol=0, atol=1e-2)
    assert_array_equal(result.colours, np.r_[COLOURS, [view.GENERATED_COLOUR] * 128])


def test_the_options_reach_the_pipeline(run, model):
    assert (
        run("complete scan.ply -o a.xyz --up -z --seed 2 --steps 3 --count 40 --generated-only --view png")[0]
        == 0
    )
    expected = complete(SCAN, model=model, up="-z", seed=2, steps=3, count=40)[300:]
    assert_allclose(io.read_points("a.xyz"), expected, rtol=0, atol=1e-2)
    assert Path("a.xyz.png").read_bytes().startswith(b"\x89PNG")


def test_las_is_z_up_unless_told_otherwise(run):
    scan = laspy.create()
    scan.header.scales = [0.001] * 3  # A scanner's grid, which has room for any completion.
    scan.x, scan.y, scan.z = SCAN.T
    scan.write("scan.las")
    for name, option in [("default", ""), ("z", " --up z"), ("y", " --up y")]:
        run(f"complete scan.las -o {name}.las{option}")
    default, z, y = (io.read_points(f"{name}.las") for name in ("default", "z", "y"))
    assert np.array_equal(default, z) and not np.array_equal(default, y)
    assert_array_equal(default[:300], io.read_points("scan.las"))


def test_it_says_what_it_set_aside(run):
    io.write_points("dirty.npy", np.r_[SCAN, np.full((2, 3), np.nan), np.zeros((30, 3)), [[9e4, 1, 1]]])
    printed = run("complete dirty.npy -o out.npy")[1]
    for note in ("2 non-finite rows", "30 rows of zero padding", "1 stray", "301 measured"):
        assert note in printed


@pytest.mark.parametrize("batch", [1, 2])
def test_a_folder_goes_on_past_bad_files_and_the_status_tells(run, monkeypatch, batch):
    monkeypatch.setattr("sumi_refiner.cli.complete._CPU_BATCH", batch)
    Path("in/deep").mkdir(parents=True)
    io.write_points("in/a.npy", SCAN[:150])
    io.write_points("in/deep/z.npy", SCAN)
    io.write_points("in/dot.xyz", SCAN[:1])
    Path("in/bad.ply").write_bytes(FILES["big.ply"][:-9])
    Path("in/mesh.obj").write_bytes(FILES["pyramid.obj"])
    Path("in/notes.md").write_text("not a scan")

    status, printed, errors = run("complete in -o out")
    assert status == 1 and "completed 3 of 5 scans into out" in printed
    assert ["bad.ply" in line or "dot.xyz" in line for line in errors.splitlines()] == [True, True]
    assert {path.as_posix() for path in Path("out").rglob("*.*")} == {
        "out/a.npy",
        "out/deep/z.npy",
        "out/mesh.obj.ply",
    }
    run("complete in/deep/z.npy -o alone.npy")
    assert_allclose(np.load("out/deep/z.npy"), np.load("alone.npy"), rtol=0, atol=0 if batch == 1 else 1e-2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.ply", "missing.ply: no such file"),
        ("empty.ply", "it is empty"),
        ("line.xyz", "one line"),
        ("scan.ply -o scan.ply", "is an input"),
        ("scan.ply -o .", "is an input"),
        ("scan.ply -o link.ply", "is an input"),
        ("scan.ply -o out.stl", "end its name in"),
        ("scan.ply -o nowhere/out.ply", "no folder nowhere"),
        ("scan.ply -o line.xyz/out.ply", "cannot write"),
        ("scan.ply --view out.gif", "--view takes"),
        ("scan.ply --view nowhere/out.png", "no folder nowhere"),
        ("scan.ply --up sideways", "up must be"),
        ("scan.ply --count 0", "--count"),
        ("scan.ply --steps 999", "steps"),
        ("scan.ply --model hollow", "config.json"),
        ("scan.ply --device abacus", "try cpu"),
        ("scan.ply --colour", "--colour"),
        (". -o inside", "within the input"),
        ("hollow -o out", "has no file"),
        ("hollow -o out.ply", "must be a folder"),
        ("hollow -o out --view out.png", "for a folder"),
        ("new\nline\x1b[2J.ply", "\\x1b[2J"),
    ],
)
def test_a_fault_is_one_line_and_changes_no_file(run, arguments, cause):
    Path("hollow").mkdir()
    Path("empty.ply").touch()
    Path("link.ply").hardlink_to("scan.ply")
    io.write_points("line.xyz", SCAN[:, :1] * [1, 1, 1])
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    status, printed, errors = run(f"complete {arguments}")
    assert status != 0 and printed == ""
    assert errors.startswith("error: ") and errors.count("\n") == 1 and cause in errors
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before


@pytest.mark.parametrize(
    ("library", "option", "extra"), [("laspy", "-o a.las", "las"), ("plotly", "--view html", "view")]
)
def test_a_missing_extra_is_named_before_any_work(run, monkeypatch, library, option, extra):
    monkeypatch.setitem(sys.modules, library, None)
    status, _, errors = run(f"complete scan.ply {option}")
    assert status == 1 and f"sumi-refiner[{extra}]" in errors
    assert list(Path().iterdir()) == [Path("scan.ply")]


def test_the_demo_completes_and_draws_with_the_bundled_model(run):
    status, printed, _ = run("demo")
    names = {path.name for path in Path().glob("sumi-demo*")}
    assert status == 0 and names == {"sumi-demo-scan.ply", "sumi-demo.ply", "sumi-demo.png", "sumi-demo.html"}
    assert all(name in printed for name in names)
    assert len(io.read_points("sumi-demo.ply")) > len(io.read_points("sumi-demo-scan.ply"))


def test_a_model_for_posed_benchmark_shapes_gets_a_note(run):
    small_model(frame="data").save_pretrained("posed")
    status, _, errors = run("complete scan.ply --model posed")
    assert status == 0 and "posed benchmark shapes" in errors
