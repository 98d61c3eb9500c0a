"""What the examples share: scans to learn from, a plain training loop, and the score."""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import trange

from sumi_refiner.data.augment import block, varied_shape
from sumi_refiner.data.layouts import open_data
from sumi_refiner.data.simulate import simulate_pair
from sumi_refiner.metrics import chamfer_l1

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
Pair = tuple[np.ndarray, np.ndarray]


class Scans(NamedTuple):
    """`draw` gives a random (partial, complete) pair to train on, and `held_out` the pairs to score."""

    draw: Callable[[np.random.Generator], Pair]
    held_out: Callable[[], Iterable[Pair]]


def generated_scans(scan_points: int = 2048, target_points: int = 16384) -> Scans:
    """Simulated depth scans of random boxes, prisms and cylinders: no download, and no benchmark."""
    bases = [block((1, 0.5, 0.7), (0, 0, 0), sides) for sides in (4, 6, 24)]

    def draw(rng: np.random.Generator) -> Pair:
        shape = varied_shape(bases, int(rng.integers(len(bases))), rng)
        return simulate_pair(
            [shape], 0, rng, scan_points=scan_points, target_points=target_points, augment=False, turn=False
        )

    return Scans(draw, lambda: (draw(np.random.default_rng([1, index])) for index in range(4)))


def load_scans(folder: Path | None) -> Scans:
    """Any data that `sumi-refiner train` reads, scored on its validation split; or else generated scans."""
    if folder is None:
        return generated_scans()
    data = open_data(folder, augment=False, turn=False)
    return Scans(
        lambda rng: data.train.sample(int(rng.integers(len(data.train))), rng),
        lambda: (data.val[index] for index in range(len(data.val))),
    )


def train(model: nn.Module, scans: Scans, steps: int, batch: int, levels: slice = slice(-1, None)) -> None:
    """Minimise the CD-L1 of some `levels` of the model's clouds, by default the last alone."""
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    rng = np.random.default_rng(0)
    model.train()
    for _ in trange(steps, desc="training", leave=False, disable=None):
        partial, target = _stacked([scans.draw(rng) for _ in range(batch)])
        losses = [chamfer_l1(cloud, target).mean() for cloud in model(partial)[levels]]
        optimizer.zero_grad()
        torch.stack(losses).sum().backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def score(model: nn.Module, scans: Scans, level: int = -1) -> float:
    """The mean CD-L1 x 1000 of one of the model's clouds on the held-out scans. Lower is better."""
    model.eval()
    batches = (_stacked([pair]) for pair in scans.held_out())
    return (
        1000
        * torch.cat([chamfer_l1(model(partial)[level], target) for partial, target in batches]).mean().item()
    )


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
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("-o", "--output", type=Path, help="a folder to save the trained refiner in")
    return parser.parse_args()


def stock_weights(checkpoint: Path) -> dict[str, Tensor]:
    """The weights in a checkpoint of either host's runner, less the prefix that DataParallel gives them."""
    saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
    weights = saved["model" if "model" in saved else "base_model"]
    return {name.removeprefix("module."): value for name, value in weights.items()}


def _stacked(pairs: list[Pair]) -> list[Tensor]:
    return [torch.from_numpy(np.stack(clouds)).to(DEVICE) for clouds in zip(*pairs, strict=True)]
