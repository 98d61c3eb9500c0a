"""Saving and loading a module as `config.json` and safetensors."""

import json
import os
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import nn

from sumi_refiner._atomic import atomic_path

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"

ModuleT = TypeVar("ModuleT", bound="Pretrained")


class Pretrained(nn.Module):
    """A module that is rebuilt from `config`, its constructor's arguments."""

    KIND: str
    config: dict[str, Any]

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write the settings and weights into `folder`, which is made if need be."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        weights = {name: tensor.contiguous() for name, tensor in self.state_dict().items()}
        with atomic_path(folder / WEIGHTS_FILE) as path:
            # With the settings beside the weights, a mismatch can be traced to the setting that changed.
            path.write_bytes(safetensors.torch.save(weights, {"config": json.dumps(self.config)}))
        with atomic_path(folder / CONFIG_FILE) as path:
            settings = {"class": self.KIND, "format_version": FORMAT_VERSION, **self.config}
            path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def from_pretrained(cls: type[ModuleT], folder: str | os.PathLike[str]) -> ModuleT:
        """Load what `save_pretrained` wrote, strictly: in float32, on the CPU and in eval mode."""
        folder = Path(folder)
        for name in (CONFIG_FILE, WEIGHTS_FILE):
            if not (folder / name).is_file():
                raise FileNotFoundError(f"{folder} has no {name}: give the folder of a saved model or a run")
        try:
            settings = dict(json.loads((folder / CONFIG_FILE).read_text(encoding="utf-8")))
            weights = safetensors.torch.load_file(folder / WEIGHTS_FILE)
        except (ValueError, TypeError, safetensors.SafetensorError) as error:
            raise ValueError(f"the model in {folder} is damaged ({error}): copy or save it again") from error

        kind, version = settings.pop("class", None), settings.pop("format_version", None)
        if kind != cls.KIND:
            raise ValueError(f"{folder} holds {kind or 'some other model'}, but a {cls.KIND} is needed")
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{folder} has format version {version}, not {FORMAT_VERSION}: upgrade sumi-refiner"
            )
        try:
            with torch.random.fork_rng(devices=[]):  # Loading must not advance the caller's random numbers.
                module = cls(**settings)
        except TypeError as error:
            raise ValueError(f"{folder / CONFIG_FILE} has a setting that does not apply: {error}") from error

        if mismatch := _first_mismatch(module, weights):
            saved = json.loads(_saved_settings(folder / WEIGHTS_FILE))
            changed = [
                f"{key}={settings.get(key)} (saved with {saved[key]})"
                for key in saved
                if saved[key] != settings.get(key)
            ]
            raise ValueError(
                f"the weights in {folder} do not fit {', '.join(changed) or CONFIG_FILE}: {mismatch}"
            )
        module.load_state_dict(weights)
        return module.eval()


def _saved_settings(path: Path) -> str:
    with safetensors.safe_open(path, "pt") as file:
        return (file.metadata() or {}).get("config", "{}")


def _first_mismatch(module: nn.Module, weights: dict[str, torch.Tensor]) -> str | None:
    expected = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    found = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name):
            return f"{name} is {found.get(name, 'missing')}, expected {expected.get(name, 'no such weight')}"
    return None
