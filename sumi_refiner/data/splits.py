"""What every kind of data has in common: splits of named samples, and the way they are scored."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sumi_refiner.data.frames import check_nearby

Pair = tuple[np.ndarray, np.ndarray]
# A pair, or a pair and a prediction.
Sample = tuple[np.ndarray, ...]
# What a shape is known by in any copy of its data: a benchmark's name for it, or numbers from its geometry.
Identity = str | list[float]
# Whole scans are padded to a multiple of this, so that they can share a batch.
_PADDING_UNIT = 1024


class Label(NamedTuple):
    """A sample's name, its category, the name of its complete shape, and on ShapeNet its difficulty."""

    name: str
    category: str
    shape: str
    difficulty: str = ""


@dataclass(frozen=True)
class Protocol:
    """How a kind of data is reported.

    Attributes:
        name: the heading of the table.
        preset: the preset that trains on it by default.
        frame: the frame in which distances are taken, in words.
        metric: the headline metric, which also picks the best checkpoint.
        cd_l2_multiplier: what CD-L2 is multiplied by. CD-L1 is always multiplied by 1000.
        by_category: whether the overall figure is the mean of the category means, or of the samples.
        test_samples: the size of the published test split, where there is one.
        has_targets: whether complete shapes are known. If not, a sample's target is its scan.
    """

    name: str
    preset: str
    frame: str
    metric: str = "cd_l1"
    cd_l2_multiplier: int = 1000
    by_category: bool = False
    test_samples: int | None = None
    has_targets: bool = True

    @property
    def is_benchmark(self) -> bool:
        return self.preset != "finetune"


class Split(ABC):
    """A dataset of (partial (N, 3), target (M, 3)) float32 arrays. Zero rows of a partial are padding.

    Samples for a refiner have a third array, the prediction (P, 3). Point counts may differ between samples.
    `split[i]` is the same every time; training calls `split.sample(i, rng)` for a fresh draw.
    """

    def __init__(self, protocol: Protocol, name: str, labels: Sequence[Label]) -> None:
        if not labels:
            raise ValueError(f"the {name} split of {protocol.name} has no samples")
        self.protocol, self.name, self.labels = protocol, name, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Sample:
        # Seeded by name, so that adding or removing a file changes no other sample.
        return self.sample(index, np.random.default_rng(stable_hash(self.labels[index].name)))

    def sample(self, index: int, rng: np.random.Generator) -> Sample:
        """Load a sample, with every random choice from `rng`. A damaged one is a ValueError naming it."""
        label = self.labels[index]
        with naming(f"sample {label.name} of the {self.name} split"):
            clouds = self._load(index, rng)
            if not all(np.isfinite(cloud).all() for cloud in clouds):
                raise ValueError("it has coordinates that are not finite")
            if not all(cloud.any() for cloud in clouds):
                raise ValueError("all its points are (0, 0, 0)")
        return clouds

    @cached_property
    def has_predictions(self) -> bool:
        return len(self[0]) == 3

    def to_sample_frame(self, index: int, points: np.ndarray) -> np.ndarray:
        """Move (N, 3) points from the frame of a sample's files to the frame of `self[index]`."""
        return points

    def check_prediction(self, prediction: np.ndarray, target: np.ndarray) -> None:
        """Refuse an (N, 3) prediction that is in another frame than its sample's (M, 3) target."""
        check_nearby("prediction", prediction, target)

    def sample_name(self, saved: str) -> str:
        """Return the sample's name for that of a saved prediction, without its suffix."""
        return saved

    @property
    def conventions(self) -> dict[str, str]:
        """The choices behind the samples that the protocol leaves open, for a table to state."""
        return {}

    def identities(self) -> dict[str, Identity]:
        """Return the identity of each label's shape."""
        return {label.shape: f"{self.protocol.preset} {self.name} {label.shape}" for label in self.labels}

    def distinct_target_rows(self, index: int) -> int | None:
        """Return the number of rows after which a sample's target repeats itself, if it may."""
        return None

    def named_by_shape(self) -> dict[str, str]:
        """Map the name of each sample that can stand for its whole shape to the name of that shape."""
        samples = Counter(label.shape for label in self.labels)
        return {label.name: label.shape for label in self.labels if samples[label.shape] == 1}

    def stored_scans(self) -> "Split":
        """Return this split with a sample for each scan that a saved prediction can belong to, unvaried."""
        return self

    @abstractmethod
    def _load(self, index: int, rng: np.random.Generator) -> Sample: ...


@dataclass
class Data:
    """A recognised data set. A split's files are first touched when that split is asked for.

    `options` has the value of each option of `open_data` that this kind of data follows.
    """

    path: Path
    protocol: Protocol
    openers: dict[str, Callable[[], Split]]
    options: dict[str, Any] = field(default_factory=dict)
    _opened: dict[str, Split] = field(default_factory=dict, repr=False)

    def split(self, name: str) -> Split:
        """Return "train", "val", "test" or, for data that comes undivided, "all"."""
        if name not in self.openers:
            raise ValueError(f"{self.path} has no {name} split; it has: {', '.join(self.openers)}")
        if name not in self._opened:
            self._opened[name] = self.openers[name]()
        return self._opened[name]

    def fingerprint(self) -> str:
        """Hash the names of the samples that a run trains and validates on."""
        names = "\n".join(label.name for split in (self.train, self.val) for label in split.labels)
        return f"{stable_hash(self.protocol.name + names):016x}"

    @property
    def train(self) -> Split:
        return self.split("train")

    @property
    def val(self) -> Split:
        return self.split("val")

    @property
    def test(self) -> Split:
        return self.split("test")


# Builds split `name` from the source of that name, or, with `held_out`, from its share of the source.
Builder = Callable[[str, Path, "HeldOut | None"], Split]


@dataclass(frozen=True)
class HeldOut:
    """The rule that sets a validation split aside. It depends on the shapes' names alone."""

    share: float
    most: int = 800

    def rows(self, split: str, shapes: Sequence[str]) -> list[int]:
        """Return the rows that go to `split`, "train" or "val". Rows of one shape stay together."""
        ranked = sorted(set(shapes), key=stable_hash)
        if len(ranked) < 2:
            raise ValueError(
                f"found {len(ranked)} training shape and no validation split; holding one out needs two"
            )
        held = set(ranked[: min(self.most, max(1, round(self.share * len(ranked))))])
        return [row for row, shape in enumerate(shapes) if (shape in held) == (split == "val")]


def rows_of(split: str, shapes: Sequence[str], held_out: HeldOut | None) -> Sequence[int]:
    """Return the rows of a source that belong to `split`: all of them, unless a part is held out."""
    return range(len(shapes)) if held_out is None else held_out.rows(split, shapes)


def divide(path: Path, protocol: Protocol, sources: dict[str, Path], build: Builder, share: float) -> Data:
    """Make data of `sources`, a file or folder per split, holding `share` out where "val" is missing."""

    def opener(name: str, source: Path, held_out: HeldOut | None) -> Callable[[], Split]:
        return lambda: build(name, source, held_out)

    openers = {name: opener(name, source, None) for name, source in sources.items()}
    pool = sources.get("train", sources.get("all"))
    if pool is not None and "val" not in sources:
        openers |= {name: opener(name, pool, HeldOut(share)) for name in ("train", "val")}
    return Data(path, protocol, openers)


def stable_hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogateescape")).digest()[:8], "little")


@contextmanager
def naming(what: object) -> Iterator[None]:
    """Turn a failure to read something into a ValueError that says what it was."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise ValueError(f"cannot use {what}: {error}") from error


def pad_scan(points: np.ndarray, count: int | None, rng: np.random.Generator) -> np.ndarray:
    """Shuffle (N, 3) points, keep at most `count`, and fill up to (count, 3) float32 with zero rows.

    With no `count`, every point is kept.
    """
    count = count or math.ceil(len(points) / _PADDING_UNIT) * _PADDING_UNIT
    kept = points.take(rng.permutation(len(points))[:count], axis=0)
    padded = np.zeros((count, 3), dtype=np.float32)
    padded[: len(kept)] = kept
    return padded
