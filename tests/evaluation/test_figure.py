from benchmarks.small_sets import write_pcn
from sumi_refiner.training import draw


def test_six_shapes_are_drawn_from_the_categories_in_turn(tmp_path):
    pcn = write_pcn(tmp_path, categories=3, shapes=3, points=128)
    axes = draw({"mirror": lambda partial: -partial}, pcn).axes
    assert [axis.get_title() for axis in axes[:3]] == ["Input", "mirror", "Ground truth"]
    synsets = [axis.get_ylabel()[:8] for axis in axes[::3]]
    assert synsets == ["02691156"] * 2 + ["02933112"] * 2 + ["02958343"] * 2
