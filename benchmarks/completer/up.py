"""Train the network that finds which way is up: python -m benchmarks.completer.up MESHES -o FINDER"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from sumi_refiner import ops
from sumi_refiner.data import open_data
from sumi_refiner.data.simulate import SHARES, simulate_pair
from sumi_refiner.geometry.shape import Shape
from sumi_refiner.geometry.square_axes import KEPT, candidate_axes
from sumi_refiner.geometry.surface import Surface, measure_surface
from sumi_refiner.nn.up_finder import UpFinder, sample_of
from sumi_refiner.training.muon import Muon

BATCH, RATE = 16, 6e-3
STANDING = SHARES | {"tilt": 0, "tumble": 0, "lying": 0}
NEAR = math.radians(5)  # An axis this far from the true one is about half as good.


def turned_scans(shapes: Sequence[Shape], count: int, rng: np.random.Generator) -> tuple[Surface, Tensor]:
    """Scans at random rotations, and their shapes' x, y and z as the rows of (B, 3, 3)."""
    scans = [
        simulate_pair(shapes, index, rng, target_points=1, augment=True, turn=False, shares=STANDING)[0]
        for index in rng.integers(len(shapes), size=count)
    ]
    axes = torch.tensor(Rotation.from_quat(rng.normal(size=(count, 4))).as_matrix(), dtype=torch.float32)
    return measure_surface(torch.from_numpy(np.stack(scans)) @ axes), axes


def loss(finder: UpFinder, surface: Surface, true_axes: Tensor) -> Tensor:
    sample = sample_of(surface)
    proposed = candidate_axes(sample)
    # The first are the best supported, and the principal axes follow the square ones.
    odds = 1 / (2 + torch.arange(proposed.shape[1])) ** 1.3
    odds[KEPT : KEPT + 3] = odds[3]
    some = proposed[:, odds.multinomial(11)]
    nearly = true_axes[:, [1, 1, 1, 0, 2]]
    nearly = nearly + torch.randn_like(nearly) * 0.2 * torch.rand_like(nearly[..., :1]).square()
    axes = functional.normalize(torch.cat([some, nearly], dim=1), dim=2)
    axes = axes * torch.randn_like(axes[..., :1]).sign()

    logits, corrected = finder.judge(sample, axes)
    cosines = axes @ true_axes.mT
    closest, which = cosines.abs().max(dim=2, keepdim=True)
    labels = torch.exp((torch.cat([cosines[..., 1:2], -cosines[..., 1:2], closest], dim=2) - 1) / NEAR**2)
    aim = ops.gather_rows(true_axes, which[..., 0]) * cosines.gather(2, which).sign()
    miss = ((corrected - aim).square().sum(dim=2) + 1e-5).sqrt()
    reachable = closest[..., 0] > math.cos(math.radians(25))
    tilt = ((miss / NEAR).log1p() * reachable).mean()
    return functional.binary_cross_entropy_with_logits(logits, labels) + 0.5 * tilt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("meshes", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--start-from", type=Path, help="an earlier FINDER")
    arguments = parser.parse_args()

    torch.manual_seed(arguments.seed)
    torch.set_flush_denormal(True)
    data, rng, finder = (
        open_data(arguments.meshes, views=1),
        np.random.default_rng(arguments.seed),
        UpFinder(),
    )
    if arguments.start_from:
        finder.load_state_dict(safetensors.torch.load_file(arguments.start_from))
    held_out, true_axes = turned_scans(data.split("val").shapes, 300, rng)
    shapes, optimizer = data.split("train").shapes, Muon(finder, RATE, weight_decay=0.02)
    for step in range(1, arguments.steps + 1):
        for group in optimizer.param_groups:
            group["lr"] = RATE * min(step / 30, 1, (1 - step / (arguments.steps + 1)) / 0.7)
        optimizer.zero_grad()
        loss(finder, *turned_scans(shapes, BATCH, rng)).backward()
        torch.nn.utils.clip_grad_norm_(finder.parameters(), 1)
        optimizer.step()
        if step % 1000 == 0 or step == arguments.steps:
            cosines = (true_axes @ finder(held_out)[..., None])[..., 0]
            up, square = (
                (values > math.cos(NEAR)).float().mean() for values in (cosines[:, 1], cosines.abs().amax(1))
            )
            print(
                f"step {step}: within 5 degrees of up {up:.1%}, of any axis of the shape {square:.1%}",
                flush=True,
            )
            safetensors.torch.save_file(finder.state_dict(), arguments.output)


if __name__ == "__main__":
    main()
