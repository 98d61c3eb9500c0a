import numpy as np
import pytest
import torch
import trimesh
from numpy.testing import assert_allclose, assert_array_equal

import sumi_refiner
from sumi_refiner.geometry.axes import upright
from sumi_refiner.io import Cloud
from sumi_refiner.pipeline import complete, generate, prepare
from sumi_refiner.pipeline.generation import choose_generated
from tests.networks import box_corner, disturbed, small_model

SCAN = box_corner(3000)[0].double().numpy()


@pytest.fixture
def model():
    return disturbed(small_model(frame="scan")).eval()


def test_the_bundled_model_completes_on_the_cpu():
    result = sumi_refiner.complete(SCAN)
    assert result.dtype == np.float64 and len(result) > len(SCAN) and np.isfinite(result).all()
    assert_array_equal(result[: len(SCAN)], SCAN)


@pytest.mark.parametrize(
    ("scale", "shift"), [(1000, [-4e4, 9e3, 7e4]), (1e-6, 0), (20, [665_187, 5_648_349, 241])]
)
def test_units_and_position_do_not_matter(model, scale, shift):
    moved = complete(SCAN * scale + shift, model=model)
    assert_allclose((moved - shift) / scale, complete(SCAN, model=model), rtol=0, atol=1e-9)


@pytest.mark.parametrize("up", ["x", "z", "-x", "-y", "-z"])
def test_the_result_comes_back_in_the_pose_of_the_scan(model, up):
    lying = complete(SCAN @ upright(up).T, model=model, up=up)
    assert_allclose(lying @ upright(up), complete(SCAN, model=model), rtol=0, atol=1e-12)


def test_it_takes_what_people_hold(model):
    expected = complete(SCAN, model=model, up="z")
    for held in [SCAN.reshape(50, 60, 3), np.c_[SCAN, SCAN], trimesh.PointCloud(SCAN)]:
        assert_array_equal(complete(held, model=model, up=(0, 0, 1)), expected)


def test_the_network_sees_all_of_a_sorted_cloud_in_a_unit_box(model):
    points = box_corner(10_000)[0].numpy() * 7 + 100
    seen = []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].numpy()))
    complete(points[points[:, 0].argsort()], model=model)
    assert len(np.unique(seen[0], axis=0)) == 2048
    assert_allclose([seen[0].min(0), seen[0].max(0)], [[-0.5, -0.3, -0.2], [0.5, 0.3, 0.2]], atol=0.01)


def test_the_networks_frame_maps_back_onto_the_scan():
    points = SCAN[:50] * 30 + 1e6
    scan = prepare(Cloud(points), up="-z")
    assert np.linalg.norm(scan.restore(scan.sample)[:, None] - points, axis=2).min(axis=1).max() < 30 * 2**-16


def test_strays_are_returned_but_do_not_shape_the_result(model):
    result = complete(np.r_[SCAN, [[500, 0, 0]]], model=model)
    assert result[len(SCAN)].tolist() == [500, 0, 0]
    assert np.abs(result[len(SCAN) + 1 :]).max() < 5


def test_each_part_of_a_model_keeps_its_own_mode(model):
    model.train().coarse.eval()
    complete(SCAN, model=model)
    assert model.fine.training and not model.coarse.training


def test_a_seed_decides_the_result_and_nothing_else_is_disturbed(model):
    state = torch.get_rng_state()
    first = complete(SCAN, model=model, seed=3)
    assert_array_equal(complete(torch.from_numpy(SCAN).requires_grad_(), model=model.train(), seed=3), first)
    assert model.training and torch.equal(torch.get_rng_state(), state)
    assert not np.array_equal(complete(SCAN, model=model, seed=4), first)
    assert not np.array_equal(complete(SCAN, model=model, seed=3, steps=5), first)


def test_a_batch_gives_each_scan_its_own_result(model):
    scans = [prepare(Cloud(points)) for points in (SCAN[:40] * 2, SCAN, SCAN[:700] + 5)]
    for scan, together in zip(scans, generate(scans, model), strict=True):
        assert_allclose(together.points, generate([scan], model)[0].points, atol=1e-4)


@pytest.mark.parametrize("count", [1, 50, 128, 256, 300])
@pytest.mark.parametrize("measured", [20, 3000])
def test_any_number_of_points_in_and_out(model, measured, count):
    generated = complete(SCAN[:measured], model=model, count=count)[measured:]
    assert len(np.unique(generated, axis=0)) == len(generated) == count


def test_fewer_points_go_evenly_where_the_scan_has_none():
    line = torch.linspace(0, 1, 1001)[:, None] * torch.tensor([1.0, 0, 0])
    chosen = choose_generated(line, line[:500], 17)[:, 0].sort().values
    assert chosen.min() > 0.5 and chosen.diff().max() < 0.04


@pytest.mark.parametrize(
    ("points", "options", "cause"),
    [
        (SCAN.T, {}, r"\(N, 3\)"),
        (SCAN[:0], {}, "0 distinct"),
        (np.ones((99, 3)), {}, "1 distinct"),
        (SCAN * np.nan, {}, "0 distinct"),
        (SCAN[:, :1] * [1, 2, 3], {}, "one line"),
        (SCAN * 1e308, {}, "too large"),
        (SCAN, {"up": "w"}, "up must be"),
        (SCAN, {"up": (0, 0, 0)}, "up must be"),
        (SCAN, {"up": (0, 1)}, "up must be"),
        ("scan.ply", {}, "read_points"),
        (SCAN, {"count": 0}, "count must be"),
        (SCAN, {"steps": 201}, "steps"),
    ],
)
def test_what_cannot_be_completed_is_named(model, points, options, cause):
    with pytest.raises(ValueError, match=cause):
        complete(points, model=model, **options)


def test_a_diverged_model_is_an_error_and_not_a_cloud_of_nan(model):
    model.child_offsets.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="not finite"):
        complete(SCAN, model=model)
