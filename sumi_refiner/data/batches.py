"""Batches of a split, in an order and with random draws that depend on nothing but a seed and a position."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from sumi_refiner.data.splits import Split

_ORDER, _DRAW, _NOISE = range(3)


class Draw(NamedTuple):
    """A row of a split, and for training the run's seed and the sample's position in the run."""

    row: int
    seed: int | None = None
    position: int = 0

    def noise_generator(self) -> torch.Generator:
        """Return the generator of this sample's diffusion noise."""
        state = np.random.SeedSequence([self.seed or 0, _NOISE, self.position]).generate_state(1)
        return torch.Generator().manual_seed(int(state[0]))


class Batch(NamedTuple):
    """Samples of equal point counts: (B, N, 3) scans, (B, M, 3) targets and perhaps (B, P, 3) predictions."""

    draws: Sequence[Draw]
    partial: Tensor
    target: Tensor
    prediction: Tensor | None = None


def training_draws(
    size: int, batch_size: int, seed: int, steps: range, rank: int = 0, processes: int = 1
) -> Iterator[list[Draw]]:
    """Yield one process's share of each of `steps`. The `size` rows are reshuffled every epoch."""
    shuffled_epoch, order = -1, np.empty(0, dtype=np.int64)
    for step in steps:
        draws = []
        for position in range(step * batch_size + rank, (step + 1) * batch_size, processes):
            epoch, place = divmod(position, size)
            if epoch != shuffled_epoch:
                shuffled_epoch, order = epoch, np.random.default_rng([seed, _ORDER, epoch]).permutation(size)
            draws.append(Draw(int(order[place]), seed, position))
        yield draws


def load_batches(
    split: Split, draws: Iterable[Sequence[Draw]], workers: int, device: torch.device
) -> Iterator[Batch]:
    """Yield the batches of `load_groups` one by one."""
    for batches in load_groups(split, draws, workers, device):
        yield from batches


def load_groups(
    split: Split, draws: Iterable[Sequence[Draw]], workers: int, device: torch.device
) -> Iterator[list[Batch]]:
    """Load each group of `draws` onto `device`, as a batch for each set of point counts in it.

    Samples are made in `workers` processes, or in this one if that is 0.
    """
    loader = DataLoader(
        _Batches(split),
        batch_size=None,
        sampler=draws,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # Or starting the loader would advance the global generator.
    )
    with _script_hidden(workers > 0 and type(split).__module__.startswith("sumi_refiner.")):
        groups = iter(loader)
    for group in groups:
        if isinstance(group, ValueError):
            raise group
        yield [
            Batch(members, *(cloud.to(device, non_blocking=True) for cloud in clouds))
            for members, clouds in group
        ]


@contextmanager
def _script_hidden(hidden: bool) -> Iterator[None]:
    """A worker that is not forked runs the user's script again, unless it is told of none.

    Only a split of the user's own making can need anything from the script.
    """
    script = sys.modules["__main__"]
    if hidden:
        sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


class _Batches(Dataset):
    def __init__(self, split: Split) -> None:
        self._split = split

    def __getitem__(self, draws: Sequence[Draw]) -> list[tuple[list[Draw], list[Tensor]]] | ValueError:
        try:
            samples = [
                self._split[row]
                if seed is None
                else self._split.sample(row, np.random.default_rng([seed, _DRAW, position]))
                for row, seed, position in draws
            ]
        except ValueError as error:
            return error  # Raised in a worker, its message would come wrapped in a traceback.
        by_counts = defaultdict(list)
        for draw, sample in zip(draws, samples, strict=True):
            by_counts[tuple(map(len, sample))].append((draw, *sample))
        columns = (zip(*rows, strict=True) for rows in by_counts.values())
        return [
            (list(members), [torch.from_numpy(np.stack(cloud)) for cloud in clouds])
            for members, *clouds in columns
        ]


def _unchanged(batch: Any) -> Any:
    return batch
