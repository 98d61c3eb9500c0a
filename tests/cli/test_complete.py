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
    monkeypatch.setattr("sumi_refiner.pipeline.completion._CPU_BATCH", batch)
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
        ("scan.ply -o line.xyz", "--overwrite"),
        ("scan.ply --view taken.png", "--overwrite"),
        ("scan.ply -o link.ply --overwrite", "is an input"),
        ("scan.ply --columns 1,2,3", "no input is one"),
        ("line.xyz --columns 1,2", "--columns takes"),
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
    Path("taken.png").touch()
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


def test_only_an_earlier_result_for_the_same_input_is_replaced(run):
    io.write_points("scan.pcd", SCAN[:200])
    assert run("complete scan.ply")[0] == run("complete scan.ply --seed 1")[0] == 0
    result = Path("scan-completed.ply")
    first = result.read_bytes()
    status, _, errors = run("complete scan.pcd")
    assert status == 1 and "--overwrite" in errors and result.read_bytes() == first
    assert run("complete scan.pcd --overwrite")[0] == 0 and len(io.read_points(result)) == 200 + 128

    io.write_points(result, SCAN)  # the user has worked on it
    assert run("complete scan.pcd")[0] == 1
    assert_array_equal(io.read_points(result), SCAN)


def test_another_scan_in_the_output_folder_survives_and_a_project_can_move(run):
    for name in ("project/day1/chair.ply", "project/day1/desk.ply", "project/day2/chair.ply"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        io.write_points(name, SCAN)
    for project in ("project", "moved"):
        Path("project").rename(project)
        status, printed, errors = run(f"complete {project}/day1 -o {project}/day2")
        assert status == 1 and "1 of 2" in printed and f"{Path('day2/chair.ply')} exists" in errors
        assert_array_equal(io.read_points(f"{project}/day2/chair.ply"), SCAN)


def test_the_current_folder_can_be_completed_twice_and_every_file_is_done_or_named(run, tmp_path):
    for name in ("a.asc", "b.tsv", "notice.ply", "license.ply"):
        io.write_points(name, SCAN)
    for name in ("station.ptx", "photo.jpg", "README.txt"):
        Path(name).write_text("2\n2\n")
    for _ in range(2):
        status, printed, errors = run("complete .")
        assert status == 1 and "5 of 6" in printed and "station.ptx" in errors
        assert "photo.jpg" in printed and "README.txt" in printed
    results = {path.name for path in Path(f"{tmp_path.name}-completed").iterdir()}
    assert results == {"a.asc", "b.tsv", "notice.ply", "license.ply", "scan.ply"}


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".las", ".csv", ".txt", ".npz"])
def test_completing_a_result_again_keeps_its_guesses_marked(run, suffix):
    run(f"complete scan.ply -o once{suffix}")
    assert "300 measured points, then 256 generated" in run(f"complete once{suffix} -o twice{suffix}")[1]
    assert_array_equal(io.read_cloud(f"twice{suffix}").generated, np.arange(556) >= 300)


def test_what_a_result_cannot_hold_is_named_in_one_line(run):
    np.savetxt("ids.txt", np.c_[np.arange(300), SCAN], "%d %.2f %.2f %.2f")
    assert "--columns 2,3,4" in run("complete ids.txt")[2]
    printed = run("complete ids.txt --columns id,x,y,z -o out.npy")[1]
    assert "out.npy: not kept: the mark on generated points, id\n" in printed


def test_a_name_that_the_output_cannot_spell_is_no_error(run, monkeypatch):
    io.write_points("\u70b9.ply", SCAN)
    with Path("log").open("w", encoding="cp1252") as log, monkeypatch.context() as patched:
        patched.setattr(sys, "stdout", log)
        assert run("complete \u70b9.ply")[0] == 0
    assert rb"wrote \u70b9-completed.ply" in Path("log").read_bytes()


def test_the_demo_destroys_nothing(run):
    Path("sumi-demo-scan.ply").write_text("mine")
    assert run("demo")[0] == 1 and Path("sumi-demo-scan.ply").read_text() == "mine"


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
