import pytest
import trimesh

from sumi_refiner.training import evaluate


@pytest.mark.parametrize(
    "wrap",
    [
        lambda cloud: {"seeds": cloud[:, :9], "dense": cloud},
        lambda cloud: (cloud[:, :9], cloud, cloud[0, :4]),
    ],
)
def test_a_result_that_does_not_end_in_a_cloud_is_scored_on_its_largest(wrap, tmp_path):
    trimesh.creation.box([1, 0.4, 0.5]).export(tmp_path / "crate.stl")
    models = lambda scans: -scans, lambda scans: wrap(-scans)
    plain, wrapped = (evaluate(model, tmp_path, target_points=256, views=1).overall for model in models)
    assert wrapped == plain
