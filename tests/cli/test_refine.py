from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sumi_refiner
from sumi_refiner import io
from sumi_refiner.cli import main
from tests.networks import box_corner

SCAN = box_corner(300)[0].numpy()
PREDICTION = np.r_[SCAN[:100], box_corner(900, seed=1)[0].numpy() + np.float32(0.01)]


def shifted(prediction):
    return np.r_[prediction[:100], prediction[100:] + 1 / 64]


@pytest.fixture
def calls(monkeypatch):
    """Stand in for the refinement, so that each result is known. Collect its scans and options."""
    seen = []

    def refine(prediction, partial, **options):
        if np.abs(prediction.mean() - partial.mean()) > 5:
            raise ValueError("they are in different frames")
        seen.append((partial, options))
        return shifted(prediction)

    monkeypatch.setattr("sumi_refiner.pipeline.refinement.refine", refine)
    return seen


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run `refine` in a folder that holds guess.npy and scan.ply; return its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    np.save("guess.npy", PREDICTION)
    io.write_points("scan.ply", SCAN)

    def run(arguments):
        with pytest.raises(SystemExit) as stop:
            main(["refine", "--device", "cpu", *arguments.split(" ")])
        return stop.value.code, *capsys.readouterr()

    return run


def put(points, *names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        np.save(name, points) if name.endswith(".npy") else io.write_points(name, points)


def files(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "arrange",
    [
        lambda points: points,
        lambda points: points.astype(np.float64),
        lambda points: points.astype(np.float16),
        lambda points: points[None],
        lambda points: points.T,
        lambda points: np.c_[points, PREDICTION[:, :2]],
    ],
)
def test_an_array_comes_back_in_its_own_shape_and_type(run, calls, arrange):
    np.save("guess.npy", arrange(PREDICTION))
    assert run("guess.npy scan.ply --steps 3") == (0, "wrote guess-refined.npy: 1,000 points\n", "")
    result, expected = np.load("guess-refined.npy"), arrange(shifted(PREDICTION))
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert_allclose(result, expected, atol=1e-3)
    assert_array_equal(calls[0][0], SCAN)
    assert calls[0][1]["steps"] == 3


def test_other_formats_keep_their_fields_precision_and_style(run, calls):
    io.write_cloud("guess.pcd", io.Cloud(PREDICTION.astype(float), fields={"score": PREDICTION[:, 0]}))
    np.savetxt("guess.csv", PREDICTION, "%.5f", ",")
    assert run("guess.pcd scan.ply")[0] == run("guess.csv scan.ply")[0] == 0
    assert b"FIELDS x y z score\nSIZE 4 4 4 4\n" in Path("guess-refined.pcd").read_bytes()
    assert_array_equal(io.read_cloud("guess-refined.pcd").fields["score"], PREDICTION[:, 0])
    assert_allclose(np.loadtxt("guess-refined.csv", delimiter=","), shifted(PREDICTION), atol=1e-5)


def test_only_measured_points_count_as_the_scan(run, calls):
    np.savetxt("scan.txt", np.c_[np.arange(301), np.r_[SCAN, [[np.nan] * 3]]])
    io.write_cloud("whole.ply", io.Cloud(SCAN.astype(float)).with_generated(PREDICTION))
    assert run("guess.npy scan.txt --columns 2,3,4")[0] == run("guess.npy whole.ply -o b.npy")[0] == 0
    assert_array_equal([partial for partial, _ in calls], [SCAN, SCAN])


def test_folders_are_matched_by_name_and_hold_nothing_but_results(run, calls):
    put(PREDICTION, "in/a.npy", "in/chair/b.ply", "in/chair/c.1.npy")
    np.c_[PREDICTION, np.ones(1000, np.float32)].tofile("in/d.bin")
    for number, name in enumerate(["a.pcd", "chair/b/00.pcd", "chair/c.1.xyz", "d.npy", "spare.npy"]):
        put(SCAN[number:], f"scans/{name}")
    for _ in range(2):
        status, printed, errors = run("in scans -o out")
        assert (status, errors) == (0, "") and "4 of 4" in printed and "spare.npy" in printed
    assert files("out") == {"a.npy", "chair/b.ply", "chair/c.1.npy", "d.ply"}
    assert [len(partial) for partial, _ in calls[:4]] == [300, 299, 298, 297]


def test_a_bad_pair_spoils_no_other(run, calls):
    causes = {"far": "different frames", "lone": "no scan", "many": "any of", "taken": "--overwrite"}
    put(PREDICTION, *(f"in/{name}.npy" for name in (*causes, "whole")))
    put(SCAN, "scans/many/0.npy", "scans/many/1.npy", "scans/taken.npy", "scans/whole.npy", "out/taken.npy")
    put(SCAN + 100, "scans/far.npy")
    status, printed, errors = run("in scans -o out")
    assert status == 1 and "1 of 5" in printed and files("out") == {"taken.npy", "whole.npy"}
    for line, (name, cause) in zip(errors.splitlines(), causes.items(), strict=True):
        assert f"{name}.npy" in line and cause in line
    assert_array_equal(np.load("out/taken.npy"), SCAN)
    assert "2 of 5" in run("in scans -o out --overwrite")[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("guess.npy missing.ply", "missing.ply: no such file"),
        ("guess.npy scans", "two files or two folders"),
        ("guess.npy scan.ply -o scan.ply --overwrite", "is an input"),
        ("guess.npy scan.ply -o guess.npy --overwrite", "is an input"),
        ("guess.npy scan.ply -o in/a.npy", "--overwrite"),
        ("in scans -o scans --overwrite", "within the input"),
        ("in scans -o in", "within the input"),
        ("in other", "no prediction has a scan"),
        ("in scans --model other", "config.json"),
        ("in scans --device abacus", "try cpu"),
        ("in scans --steps 99999", "steps"),
    ],
)
def test_a_fault_is_one_line_and_changes_no_file(run, arguments, cause):
    put(PREDICTION, "in/a.npy", "in/b.npy")
    put(SCAN, "scans/a.npy", "scans/b.npy", "other/c.npy")
    before = {name: Path(name).read_bytes() for name in files(".")}
    status, printed, errors = run(arguments)
    assert status == 1 and printed == "" and errors.count("\n") == 1 and cause in errors
    assert {name: Path(name).read_bytes() for name in files(".")} == before


def test_the_command_gives_what_python_gives(run):
    assert run("guess.npy scan.ply -o out.npy")[0] == 0
    assert_array_equal(np.load("out.npy"), sumi_refiner.refine(PREDICTION, SCAN))
    assert_array_equal(np.load("out.npy")[:100], SCAN[:100])
