"""Train the bundled refiner: python -m benchmarks.universal.train MESHES POOL -o RUN

POOL is what `collect` wrote. The run's folder is the refiner that did best on the held-out hosts and shapes.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.universal.samples import Sample, from_host, imitated
from sumi_refiner import SUMIRefiner
from sumi_refiner.data import open_data
from sumi_refiner.data.splits import Data, Label, Protocol, Split
from sumi_refiner.geometry.shape import Shape
from sumi_refiner.training import train

FROM_HOSTS, RIGHT = 0.43, 0.13  # Shares of the samples. The rest are imitations.
STEP_COUNTS = (1, 2, 2, 2, 2, 2, 3, 4)


class Mixture(Split):
    """Hosts' predictions from `files`, and imitations and right clouds of `shapes`."""

    def __init__(
        self, protocol: Protocol, name: str, count: int, files: Sequence[Path], shapes: Sequence[Shape]
    ) -> None:
        super().__init__(
            protocol, name, [Label(f"{name}/{n}", "shapes", f"{name}/{n}") for n in range(count)]
        )
        self._files, self._shapes = files, shapes

    def _load(self, index: int, rng: np.random.Generator) -> Sample:
        kind = rng.random()
        if kind < FROM_HOSTS:
            return from_host(self._files[rng.integers(len(self._files))], rng)
        return imitated(self._shapes, rng, right=kind > 1 - RIGHT)


def mixture_data(meshes: Path, pool: Path, val_samples: int = 120) -> Data:
    """Validation has other shapes than training, and other hosts."""
    source = open_data(meshes, views=1)
    splits = {
        name: Mixture(
            source.protocol, name, count, sorted(pool.glob(f"{name}/*.npz")), source.split(name).shapes
        )
        for name, count in (("train", 10_000), ("val", val_samples))
    }
    return Data(source.path, source.protocol, {name: lambda name=name: splits[name] for name in splits})


def vary_steps(refiner: SUMIRefiner, args: Any, kwargs: dict[str, Any]) -> None:
    """Train with other step counts too, so that users can trade time for accuracy."""
    if refiner.training and refiner.scheduler is not None:
        kwargs["num_inference_steps"] = STEP_COUNTS[kwargs["generator"][0].initial_seed() % len(STEP_COUNTS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("meshes", type=Path)
    parser.add_argument("pool", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=4400)
    parser.add_argument("--rate", type=float, default=4e-3)
    parser.add_argument("--harm-weight", type=float, default=2, help="of the clouds that it makes worse")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--start-from", type=Path, help="a saved refiner; by default a new one")
    arguments = parser.parse_args()

    torch.manual_seed(arguments.seed)
    start = arguments.start_from
    refiner = SUMIRefiner(variant="universal") if start is None else SUMIRefiner.from_pretrained(start)
    refiner.denoiser.harm_weight = arguments.harm_weight
    refiner.register_forward_pre_hook(vary_steps, with_kwargs=True)
    train(
        mixture_data(arguments.meshes, arguments.pool),
        arguments.output,
        preset="refiner",
        model=refiner,
        resume=True,
        progress=True,
        max_steps=arguments.steps,
        batch_size=4,
        learning_rate=arguments.rate,
        weight_decay=0.02,
        warmup_steps=40,
        decay_share=0.75,
        average_decay=0.995,
        val_every=1100,
        seed=arguments.seed,
    )


if __name__ == "__main__":
    main()
