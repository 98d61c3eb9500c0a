"""What the examples share: shapes to learn from, the score, and the hosts' options."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import trimesh
from torch import Tensor, nn

from sumi_refiner import SUMIRefiner
from sumi_refiner.data import open_data
from sumi_refiner.data.splits import Data
from sumi_refiner.training import evaluate, train

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_SCRATCH = tempfile.TemporaryDirectory()


def temporary_folder() -> Path:
    """A new folder, which is removed when the program ends."""
    return Path(tempfile.mkdtemp(dir=_SCRATCH.name))


def load_data(folder: Path | None = None, **options: int) -> Data:
    """Any data that `sumi-refiner train` reads, or else random prisms and cylinders: no download."""
    if folder is None:
        folder, rng = temporary_folder(), np.random.default_rng(0)
        for number in range(40):
            prism = trimesh.creation.cylinder(radius=0.5, height=1, sections=rng.choice([4, 6, 24]))
            prism.apply_scale(rng.uniform(0.4, 1, 3)).export(folder / f"{number}.stl")
        options["views"] = 1
    return open_data(folder, augment=False, turn=False, **options)


def score(model: nn.Module, data: Data) -> float:
    """CD-L1 x 1000 on the validation split. Lower is better."""
    return evaluate(model, data.val).overall["cd_l1"]


def fine_tune(patched: nn.Module, data: Data, steps: int, batch: int, run: Path | None = None) -> None:
    """Train a patched network's refiner, give it the best of the run, and print its score."""
    run = run or temporary_folder()
    train(data, run, model=patched, max_steps=steps, batch_size=batch, progress=True)
    patched.fine = SUMIRefiner.from_pretrained(run).to(DEVICE)
    print(f"fine-tuned: CD-L1 {score(patched, data):.3f}")


def host_arguments(description: str | None, config: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("checkout", type=Path, help="the host's repository")
    parser.add_argument("--config", default=config, help="its stock yaml file, relative to the checkout")
    parser.add_argument(
        "--checkpoint", type=Path, help="a stock checkpoint; without one the weights are random"
    )
    parser.add_argument(
        "--data", type=Path, help="a benchmark or your own shapes; by default, generated shapes"
    )
    parser.add_argument("--steps", type=int, default=0, help="of fine-tuning; none by default")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument(
        "-o", "--output", type=Path, help="a new folder for the run, which is a saved refiner"
    )
    return parser.parse_args()


def stock_weights(checkpoint: Path) -> dict[str, Tensor]:
    """The weights in a checkpoint of either host's runner, less the prefix that DataParallel gives them."""
    saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
    weights = saved["model" if "model" in saved else "base_model"]
    return {name.removeprefix("module."): value for name, value in weights.items()}
