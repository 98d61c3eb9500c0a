"""What the command writes with the bundled network."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sumi_refiner import complete, io
from sumi_refiner.data.augment import block
from sumi_refiner.data.scanner import Camera, depth_scan

BOX = block((1, 0.6, 0.4), (0, 0, 0))
SCAN = io.Cloud(depth_scan(BOX, Camera(2.2, 0.6, pixel=0.02)).astype(np.float64))
COUNT = len(SCAN.points)


@pytest.fixture
def completed(command, tmp_path):
    def run(cloud, source, output, *options):
        io.write_cloud(tmp_path / source, cloud)
        command("complete", tmp_path / source, "-o", tmp_path / output, "--overwrite", *options)
        return io.read_cloud(tmp_path / output)

    return run


@pytest.mark.parametrize("suffix", ["ply", "pcd", "npz", "csv", "las", "npy", "xyz"])
def test_only_formats_that_name_their_columns_gain_any(completed, suffix):
    result = completed(SCAN, f"scan.{suffix}", f"whole.{suffix}", "--count", 500, "--up", "y")
    assert ("nx" in result.fields) == (suffix in ("ply", "pcd", "npz", "csv"))
    if suffix in ("npy", "xyz"):
        assert not result.fields
    else:
        confidence = result.fields["confidence"]
        assert (confidence[:COUNT] == 1).all() and 0.3 < confidence[COUNT:].min() < 1


def test_a_scanners_own_confidence_and_normals_are_kept(completed):
    own = {
        name: np.full(COUNT, value, np.float32)
        for name, value in zip(["nx", "ny", "nz", "confidence"], [0, 1, 0, 7], strict=True)
    }
    result = completed(replace(SCAN, fields=own), "scan.ply", "whole.ply")
    for name, values in own.items():
        assert_array_equal(result.fields[name][:COUNT], values)
    assert result.fields["surface_confidence"][COUNT:].min() > 0.3 and result.fields["nx"][COUNT:].any()


def test_a_result_can_be_completed_again(completed):
    first = completed(SCAN, "scan.ply", "first.ply", "--count", 100)
    second = completed(first, "again.ply", "second.ply", "--count", 50)
    assert second.fields.keys() == first.fields.keys() and second.generated.sum() == 150
    assert_array_equal(second.fields["confidence"][: COUNT + 100], first.fields["confidence"])


def test_a_viewpoint_is_a_sensor_and_options_reach_the_model(completed):
    expected = complete(SCAN.points, sensor=(-2, -1, 1), sample=True, seed=2)[COUNT:]
    assert len(expected) < 0.7 * (len(complete(SCAN.points, sample=True, seed=2)) - COUNT)
    options = "--sample", "--seed", 2, "--generated-only"
    given = completed(SCAN, "scan.ply", "given.ply", "--sensor", "-2,-1,1", *options)
    stored = completed(replace(SCAN, viewpoint=(-2, -1, 1, 1, 0, 0, 0)), "scan.pcd", "stored.ply", *options)
    assert_allclose([given.points, stored.points], [expected] * 2, atol=1e-6)


def test_a_scene_gets_a_note(command, tmp_path):
    io.write_points(tmp_path / "two.ply", np.r_[SCAN.points, SCAN.points + np.array([2, 0, 0])])
    assert "looks like a scene" in command("complete", tmp_path / "two.ply", "-o", tmp_path / "out.ply")


def test_with_nothing_sure_enough_the_result_is_the_scan(command, completed, tmp_path, monkeypatch):
    monkeypatch.setattr("sumi_refiner.pipeline.missing.TRUSTED", (2, 2))
    monkeypatch.setattr("sumi_refiner.pipeline.missing.TRUSTED_TO_CLOSE", 2)
    result = completed(SCAN, "scan.ply", "whole.ply", "--view", "png")
    assert_allclose(result.points, SCAN.points, atol=1e-6)
    part = tmp_path / "part.ply"
    errors = command("complete", tmp_path / "scan.ply", "-o", part, "--generated-only", status=1)
    assert "nothing to write" in errors and not part.exists()
