"""Train the SUMI paper's networks, and make its tables and figures. docs/reproducing.md has the commands."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch
import yaml
from easydict import EasyDict
from safetensors.torch import load_file
from torch import Tensor, nn

from sumi_refiner.adapters import install_extensions, patch
from sumi_refiner.data import open_data
from sumi_refiner.training import compare, draw, train

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PAPER = {"variant": "paper", "stage": "fine"}
# In a run's folder: what builds its network again, and the trainer's own files.
NETWORK, TRAINING = "network.json", "training"


def build(checkout: str, model: dict[str, Any], sumi: dict[str, Any] | None) -> nn.Module:
    """The host of a yaml file's `model` block, patched with the options `sumi` unless they are None."""
    install_extensions()
    sys.path.insert(0, checkout)
    import models

    if Path(models.__file__).parents[1] != Path(checkout):
        raise SystemExit(
            "One command takes runs of one checkout, as the hosts' packages have the same names."
        )
    host = models.build_model_from_cfg(EasyDict(model))
    return host if sumi is None else patch(host, **sumi)


def trained(run: Path) -> nn.Module:
    """The best network of `run`."""
    if not (run / TRAINING / "model.safetensors").is_file():
        raise SystemExit(f"{run} holds no network that this script has trained.")
    network = json.loads((run / NETWORK).read_text())
    model, weights = build(**network), load_file(run / TRAINING / "model.safetensors")
    if network["sumi"] is not None:
        weights = {f"fine.{name}": value for name, value in weights.items()}
        weights |= load_file(run / TRAINING / "host.safetensors")
    model.load_state_dict(weights)
    return model.to(DEVICE).eval()


class FirstFineLevel(nn.Module):
    """The middle one of SymmCompletion's three clouds."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, scan: Tensor) -> Tensor:
        _, fine, _ = self.model(scan)
        return fine


def run_training(arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    config, run = arguments.config.resolve(), arguments.run
    if not config.is_file() or config.parents[1].name != "cfgs":
        raise SystemExit(f"{arguments.config} is not a host's CHECKOUT/cfgs/FOLDER/NAME.yaml.")
    if arguments.stock and arguments.sumi:
        raise SystemExit("--stock trains the host without SUMI, so it takes no --sumi.")
    network = {
        "checkout": str(config.parents[2]),
        "model": yaml.safe_load(config.read_text())["model"],
        "sumi": None if arguments.stock else PAPER | dict(arguments.sumi),
    }
    if (run / TRAINING).exists() and json.loads((run / NETWORK).read_text()) != network:
        raise SystemExit(f"{run} began with another network, which {NETWORK} there describes.")
    preset = open_data(arguments.data).protocol.preset
    torch.manual_seed(options.get("seed", 0))
    model = build(**network)
    run.mkdir(parents=True, exist_ok=True)
    (run / NETWORK).write_text(json.dumps(network, indent=2) + "\n")
    train(arguments.data, run / TRAINING, model=model, preset=preset, resume=True, progress=True, **options)


def make_table(arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    models = {run.name: trained(run) for run in arguments.runs}
    table = compare(models, arguments.data, progress=True, **options)
    print(table)
    table.save(arguments.output)


def make_figure(arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    models = {run.name: trained(run) for run in arguments.runs}
    if arguments.first_fine_level:
        models = {name: FirstFineLevel(model) for name, model in models.items()}
    draw(models, arguments.data, arguments.output, **options)


def assignment(text: str) -> tuple[str, Any]:
    name, value = text.split("=", 1)
    try:
        return name, json.loads(value)
    except json.JSONDecodeError:
        return name, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    pairs = {"type": assignment, "nargs": "+", "action": "extend", "default": [], "metavar": "NAME=VALUE"}

    def command(name: str, action: Any, about: str, callee: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=about)
        added.add_argument("data", type=Path, help="the benchmark's folder")
        added.add_argument("--set", **pairs, help=f"keywords of sumi_refiner.training.{callee}")
        added.set_defaults(action=action)
        return added

    training = command("train", run_training, "train a network, or resume its run", "train")
    training.add_argument("config", type=Path, help="a stock yaml file, in its host's checkout")
    training.add_argument("run", type=Path, help="the run's folder")
    training.add_argument("--sumi", **pairs, help=f"options of patch, on top of {PAPER}")
    training.add_argument("--stock", action="store_true", help="train the host without SUMI")
    table = command("table", make_table, "score runs on the test split", "compare")
    figure = command("figure", make_figure, "draw runs on a few test samples", "draw")
    figure.add_argument("--first-fine-level", action="store_true", help="in place of the dense cloud")
    for each, formats in ((table, ".tex, .md, .csv or .json"), (figure, ".png or .pdf")):
        each.add_argument("runs", type=Path, nargs="+", help="each is named after its folder")
        each.add_argument("-o", "--output", type=Path, required=True, help=f"a {formats} file")
    arguments = parser.parse_args()
    arguments.action(arguments, dict(arguments.set))


if __name__ == "__main__":
    main()
