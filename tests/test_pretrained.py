import json

import pytest
import safetensors.torch
import torch

from sumi_refiner import SUMICompletion, SUMIRefiner
from tests.networks import VARIANTS, disturbed, host_tensors, random_cloud, small_model, small_refiner


@pytest.mark.parametrize("variant", VARIANTS)
def test_sizes_and_the_step_count_load_from_the_folder_alone(variant, tmp_path):
    refiner = disturbed(small_refiner(variant, up_factor=6, group_size=3, num_inference_steps=3)).eval()
    model = disturbed(small_model(variant, frame="scan")).eval()
    refiner.save_pretrained(tmp_path / "refiner")
    model.save_pretrained(tmp_path / "model")
    state = torch.get_rng_state()
    assert torch.equal(
        SUMIRefiner.from_pretrained(tmp_path / "refiner")(*host_tensors()), refiner(*host_tensors())
    )
    loaded = SUMICompletion.from_pretrained(tmp_path / "model")
    assert torch.equal(loaded(random_cloud(50)).dense, model(random_cloud(50)).dense)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"width": 32}, r"width=32 \(saved with 16\)"),
        ({"format_version": 2}, "format version 2"),
        ({"class": "SUMICompletion"}, "holds SUMICompletion"),
        ({"widht": 16}, "widht"),
    ],
)
def test_a_mismatch_names_the_setting(change, message, tmp_path):
    small_refiner().save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        SUMIRefiner.from_pretrained(tmp_path)


def test_missing_and_damaged_weights_are_errors(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        SUMIRefiner.from_pretrained(tmp_path)
    refiner, path = small_refiner(), tmp_path / "model.safetensors"
    refiner.save_pretrained(tmp_path)
    safetensors.torch.save_file(dict(list(refiner.state_dict().items())[1:]), path)
    with pytest.raises(ValueError, match="is missing"):
        SUMIRefiner.from_pretrained(tmp_path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="damaged"):
        SUMIRefiner.from_pretrained(tmp_path)
