"""Saving and loading a module as `config.json` and safetensors, in a folder or on the Hugging Face Hub."""

import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
import safetensors.torch
import torch
from huggingface_hub.utils import EntryNotFoundError
from torch import nn

from sumi_refiner._atomic import atomic_path

FORMAT_VERSION = 2
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
# Which shapes a model has learned from. Every copy takes it along, so that none is scored on them.
PROVENANCE_FILE = "trained_on.json"
# What a config means when it lacks a setting whose default is otherwise.
_WHEN_ABSENT: dict[str, dict[str, Any]] = {
    "SUMIRefiner": {"as_published": False},
    "SUMICompletion": {"as_published": False, "anchors": None},
}

ModuleT = TypeVar("ModuleT", bound="Pretrained")


class Pretrained(nn.Module, huggingface_hub.ModelHubMixin, library_name="sumi-refiner", tags=["point-cloud"]):
    """A module that is rebuilt from `config`, its constructor's arguments.

    The mixin pushes to the Hub and writes the card. Its own loading is lenient and can fall back on a pickle,
    and its own saving deletes the config first, so those two are written here.
    """

    KIND: str
    # Where it was loaded from or trains. Evaluation reads there which shapes it has learned from.
    source_folder: Path | None = None

    @property
    def config(self) -> dict[str, Any]:
        raise NotImplementedError

    def save_pretrained(self, folder: str | os.PathLike[str], **hub_options: Any) -> Any:  # type: ignore[override]
        """Write the settings and weights into `folder`. `hub_options` are those of the Hub's mixin."""
        for module in self.modules():
            if isinstance(module, Pretrained):
                module._check_savable()
        if hub_options:
            return super().save_pretrained(Path(folder), **hub_options)
        return self._save_pretrained(Path(folder))

    def _check_savable(self) -> None:
        """Raise if `config` would not bring this module back."""

    def _save_pretrained(self, save_directory: Path) -> None:
        save_directory.mkdir(parents=True, exist_ok=True)
        weights, config = (
            {name: tensor.contiguous() for name, tensor in self.state_dict().items()},
            self.config,
        )
        if self.source_folder is not None and (self.source_folder / PROVENANCE_FILE).is_file():
            with atomic_path(save_directory / PROVENANCE_FILE) as path:
                shutil.copyfile(self.source_folder / PROVENANCE_FILE, path)
        with atomic_path(save_directory / WEIGHTS_FILE) as path:
            # With the settings beside the weights, a mismatch can be traced to the setting that changed.
            path.write_bytes(safetensors.torch.save(weights, {"config": json.dumps(config)}))
        with atomic_path(save_directory / CONFIG_FILE) as path:
            settings = {"class": self.KIND, "format_version": FORMAT_VERSION, **config}
            path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls: type[ModuleT], folder: str | os.PathLike[str], **hub_options: Any
    ) -> ModuleT:
        """Load a folder or a "user/repo" of the Hub, strictly: in float32, on the CPU and in eval mode.

        `hub_options`, such as `revision` and `token`, go to `huggingface_hub.hf_hub_download`.
        """
        folder = _downloaded(str(folder), hub_options) if _names_a_repository(folder) else Path(folder)
        settings, weights = _read(folder, cls.KIND)
        with torch.random.fork_rng(devices=[]):  # Loading must not advance the caller's random numbers.
            try:
                with torch.device("meta"):  # The settings allocate nothing until the weights bear them out.
                    outline = cls(**settings)
            except (TypeError, ValueError) as error:
                raise ValueError(
                    f"{folder / CONFIG_FILE} has a setting that does not apply: {error}"
                ) from error
            _check_fit(outline, weights, settings, folder)
            module = cls(**settings)
        module.load_state_dict(weights)
        module.source_folder = folder.absolute()
        return module.eval()


def current_name(name: str) -> str:
    """The name of a weight that may have been stored in format 1."""
    return re.sub(r"^(fine\.)?carrier\.", r"\1denoiser.group_upsampler.", name)


def _names_a_repository(folder: str | os.PathLike[str]) -> bool:
    """A mistyped path below a folder that exists is a mistyped path, and is sent nowhere."""
    found = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", folder) if isinstance(folder, str) else None
    return found is not None and not Path(found[1]).exists()


def _downloaded(repository: str, options: dict[str, Any]) -> Path:
    try:
        folder = Path(huggingface_hub.hf_hub_download(repository, CONFIG_FILE, **options)).parent
        huggingface_hub.hf_hub_download(repository, WEIGHTS_FILE, **options)
        with suppress(EntryNotFoundError):
            huggingface_hub.hf_hub_download(repository, PROVENANCE_FILE, **options)
    except Exception as error:  # Its errors have no common base but this, and differ between versions.
        raise FileNotFoundError(
            f"{repository} is no folder, and no saved model could be fetched from the Hugging Face Hub "
            f"by that name ({type(error).__name__})"
        ) from error
    return folder


def _read(folder: Path, kind: str) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} has no {name}: give the folder of a saved model or a run")
    try:
        settings = dict(json.loads((folder / CONFIG_FILE).read_text(encoding="utf-8")))
        weights = safetensors.torch.load_file(folder / WEIGHTS_FILE)
    except (ValueError, TypeError, safetensors.SafetensorError) as error:
        raise ValueError(f"the model in {folder} is damaged ({error}): copy or save it again") from error

    held, version = settings.pop("class", None), settings.pop("format_version", None)
    if held != kind:
        raise ValueError(f"{folder} holds {held or 'some other model'}, but a {kind} is needed")
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{folder} has format version {version}, and {FORMAT_VERSION} is the latest known: "
            "upgrade sumi-refiner"
        )
    return _WHEN_ABSENT[kind] | settings, {current_name(name): tensor for name, tensor in weights.items()}


def _check_fit(
    module: nn.Module, weights: dict[str, torch.Tensor], settings: dict[str, Any], folder: Path
) -> None:
    expected = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    found = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    if expected == found:
        return
    name = min(name for name in expected.keys() | found.keys() if expected.get(name) != found.get(name))
    with safetensors.safe_open(folder / WEIGHTS_FILE, "pt") as file:
        saved = json.loads((file.metadata() or {}).get("config", "{}"))
    changed = [
        f"{key}={settings.get(key)} (saved with {value})"
        for key, value in saved.items()
        if value != settings.get(key)
    ]
    raise ValueError(
        f"the weights in {folder} do not fit {', '.join(changed) or CONFIG_FILE}: "
        f"{name} is {found.get(name, 'missing')}, expected {expected.get(name, 'no such weight')}"
    )
