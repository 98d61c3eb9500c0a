import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import safetensors.torch
import torch

from sumi_refiner import SUMICompletion, SUMIRefiner
from tests.networks import UPSAMPLING, disturbed, host_tensors, random_cloud, small_model, small_refiner


@pytest.mark.parametrize("variant", UPSAMPLING)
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
        ({"format_version": 3}, "format version 3"),
        ({"class": "SUMICompletion"}, "holds SUMICompletion"),
        ({"width": 16000}, r"width=16000 \(saved with 16\)"),
        ({"num_train_timesteps": 10**9, "scheduler": None}, "num_train_timesteps"),
        ({"scheduler": {"class": "DDPMScheduler", "num_train_timesteps": 10**10}}, "num_train_timesteps"),
        ({"widht": 16}, "widht"),
    ],
)
def test_a_mismatch_names_the_setting(change, message, tmp_path):
    small_refiner().save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        SUMIRefiner.from_pretrained(tmp_path)


def test_a_model_saved_with_no_anchors_attends_to_every_keypoint(tmp_path):
    sizes = {"coarse_points": 2048, "dense_points": 2048, "width": 8, "depth": 1, "refiner_width": 16}
    model, scan = disturbed(SUMICompletion(**sizes, anchors=512)).eval(), random_cloud(600, batch=1)
    model.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(
        json.dumps(
            {name: value for name, value in json.loads(config.read_text()).items() if name != "anchors"}
        )
    )
    assert torch.equal(SUMICompletion.from_pretrained(tmp_path)(scan).dense, model(scan).dense)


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


@pytest.mark.parametrize("name", ["depth", "width", "refiner_width", "coarse_points", "dense_points"])
@pytest.mark.parametrize("size", [70_000 * 128, -8, "8", 1e3])
def test_an_absurd_size_is_refused_before_it_is_allocated(name, size, tmp_path):
    small_model().save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {name: size}))
    with pytest.raises(ValueError, match=name.removeprefix("refiner_")):
        SUMICompletion.from_pretrained(tmp_path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that stands in for the Hugging Face Hub. `asked` lists the files that were asked for."""
    mock = SimpleNamespace(folder=tmp_path / "hub", asked=[])

    def download(repo_id, filename, **options):
        mock.asked.append((repo_id, filename, options))
        if not (mock.folder / repo_id / filename).exists():
            raise huggingface_hub.utils.EntryNotFoundError(filename)
        return str(mock.folder / repo_id / filename)

    def upload(api, repo_id, folder_path, **options):
        shutil.copytree(folder_path, mock.folder / repo_id)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.HfApi, "upload_folder", upload)
    monkeypatch.setattr(
        huggingface_hub.HfApi, "create_repo", lambda api, repo_id, **options: SimpleNamespace(repo_id=repo_id)
    )
    monkeypatch.chdir(tmp_path)
    return mock


def test_a_model_goes_to_the_hub_and_comes_back(hub):
    refiner = disturbed(small_refiner()).eval()
    refiner.push_to_hub("someone/refiner")
    pushed = {path.name for path in (hub.folder / "someone/refiner").iterdir()}
    assert pushed == {"README.md", "config.json", "model.safetensors"}

    loaded = SUMIRefiner.from_pretrained("someone/refiner", revision="v1")
    assert torch.equal(loaded(*host_tensors()), refiner(*host_tensors()))
    assert all(options == {"revision": "v1"} for _, _, options in hub.asked)


def test_the_record_of_training_shapes_goes_with_every_copy(hub, tmp_path):
    small_refiner().save_pretrained("run")
    (tmp_path / "run/trained_on.json").write_text("[1]")
    SUMIRefiner.from_pretrained("run").push_to_hub("someone/refiner")
    SUMIRefiner.from_pretrained("someone/refiner").save_pretrained("copy")
    assert (tmp_path / "copy/trained_on.json").read_text() == "[1]"


def test_a_repository_with_only_a_pickle_is_refused(hub):
    small_refiner().push_to_hub("someone/refiner")
    folder = hub.folder / "someone/refiner"
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="someone/refiner is no folder"):
        SUMIRefiner.from_pretrained("someone/refiner")
    assert "pytorch_model.bin" not in str(hub.asked)


def test_a_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path):
    (tmp_path / "runs").mkdir()
    for path in ("runs/secret-project", "secret-project", "a/b/c", tmp_path / "x"):
        with pytest.raises(FileNotFoundError, match=r"no config\.json"):
            SUMIRefiner.from_pretrained(path)
    assert not hub.asked
