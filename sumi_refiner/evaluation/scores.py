"""Scores by sample, their averages, and the table or JSON that reports them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from sumi_refiner.data.splits import Label, Protocol, stable_hash
from sumi_refiner.evaluation.columns import METRICS, chosen_metrics, definitions
from sumi_refiner.evaluation.printing import Grid, Row, as_text


@dataclass(frozen=True)
class Scores:
    """What `evaluate` returns. `str()` of it is the table.

    Attributes:
        labels: the name, category, shape and difficulty of each sample.
        per_sample: for each metric, such as "cd_l1", an array beside `labels`, multiplied as in the table.
            KITTI's consistency is NaN where the car's previous frame was not scored.
        point_counts: (samples, 3), the points of each input, output and target, without padding or repeats.
        sampling: the choices behind the samples, such as the up axis.
        origin: what was scored, and what is known of its training shapes.
        steps, scheduler: the diffusion steps taken and what stepped them, where the model has a SUMI refiner.
    """

    protocol: Protocol
    split: str
    labels: list[Label]
    per_sample: dict[str, np.ndarray]
    point_counts: np.ndarray
    sampling: dict[str, str] = field(default_factory=dict)
    origin: dict[str, str] = field(default_factory=dict)
    steps: int | None = None
    scheduler: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def points(self) -> tuple[int, ...]:
        """The most points of any input, output and target."""
        return tuple(self.point_counts.max(axis=0).tolist())

    @property
    def overall(self) -> dict[str, float]:
        """The benchmark's own average."""
        return self.mean_of_categories if self.protocol.by_category else self.mean_of_samples

    @property
    def mean_of_samples(self) -> dict[str, float]:
        return self._means(np.ones(len(self.labels), dtype=bool))

    @property
    def mean_of_categories(self) -> dict[str, float]:
        rows = self.categories.values()
        columns = dict.fromkeys(column for row in rows for column in row if column != "samples")
        return {column: float(np.mean([row[column] for row in rows if column in row])) for column in columns}

    @cached_property
    def categories(self) -> dict[str, dict[str, float]]:
        names = np.array([label.category for label in self.labels])
        return {
            name: {"samples": int((names == name).sum()), **self._means(names == name)}
            for name in sorted(set(names.tolist()))
        }

    def _means(self, chosen: np.ndarray) -> dict[str, float]:
        means = {}
        for metric, values in self.per_sample.items():
            rows = np.flatnonzero(chosen & ~np.isnan(values))
            weights = None
            if METRICS[metric].by_shape:
                weights = equal_shares([self.labels[row].shape for row in rows])
            if len(rows):
                means[metric] = float(np.average(values[rows], weights=weights))
        levels = np.array([self.labels[row].difficulty for row in np.flatnonzero(chosen)])
        for level in "SMH":
            if level in levels and "cd_l2" in means:
                means[f"cd_{level.lower()}"] = float(self.per_sample["cd_l2"][chosen][levels == level].mean())
        return means

    @property
    def conventions(self) -> dict[str, str]:
        """Everything that must agree before two tables can be compared."""
        shapes = len({label.shape for label in self.labels})
        checksum = stable_hash("\n".join(label.name for label in self.labels)) >> 40
        counts = [
            f"{low:,} {role}" if low == high else f"{low:,} to {high:,} {role}"
            for low, high, role in zip(
                self.point_counts.min(axis=0), self.points, ("in", "out", "in the target"), strict=True
            )
            if high
        ]
        padding = "zero rows are no points"
        counted = " and ".join(
            METRICS[name].heading for name in self.per_sample if METRICS[name].counts_padding
        )
        if self.protocol.is_benchmark and counted:
            padding += f", except that those of a scored cloud count for the {counted}, as in the hosts' code"
        return {
            "split": f"{self.split}, {len(self.labels):,} samples of {shapes:,} shape{'s' * (shapes != 1)}"
            f" (checksum of their names: {checksum:06x})",
            **self.sampling,
            "points": ", ".join(counts),
            "padding": padding,
            "diffusion steps": str(self.steps or "none")
            + (f", by {self.scheduler}" if self.scheduler else ""),
            "frame": self.protocol.frame,
            **definitions(self.per_sample, self.protocol),
            "overall": f"mean of {'the category means' if self.protocol.by_category else 'the samples'}",
        }

    def to_dict(self) -> dict[str, Any]:
        """Everything in the table, ready for `json.dumps`."""
        return {
            "benchmark": self.protocol.name,
            "split": self.split,
            "samples": len(self.labels),
            "steps": self.steps,
            **self.overall,
            "mean_of_samples": self.mean_of_samples,
            "mean_of_categories": self.mean_of_categories,
            "categories": self.categories,
            "origin": self.origin,
            "conventions": self.conventions,
            "notes": list(self.notes),
            "per_sample": {
                "name": [label.name for label in self.labels],
                "category": [label.category for label in self.labels],
                **{
                    metric: [None if math.isnan(value) else value for value in values.tolist()]
                    for metric, values in self.per_sample.items()
                },
            },
        }

    @property
    def columns(self) -> dict[str, str]:
        """The heading of each printed figure. ShapeNet's usual table has the difficulties for CD-L1."""
        columns = {name: METRICS[name].heading for name in self.per_sample}
        if "cd_l2" in columns and any(label.difficulty for label in self.labels):
            if list(columns) == chosen_metrics(self.protocol):
                del columns["cd_l1"]
            return {"cd_s": "CD-S", "cd_m": "CD-M", "cd_h": "CD-H"} | columns
        return columns

    def rows(self) -> list[Row]:
        """The printed rows: each category, the overall figure, and the other average."""
        other = (
            ("mean of samples", self.mean_of_samples)
            if self.protocol.by_category
            else ("mean of categories", self.mean_of_categories)
        )
        columns = self.columns
        return [
            [
                name,
                f"{means.get('samples', len(self.labels)):,}",
                *(figure(means.get(column)) for column in columns),
            ]
            for name, means in [*self.categories.items(), ("overall", self.overall), other]
        ]

    def lines(self) -> list[tuple[str, str]]:
        """What is printed under the rows."""
        conventions = self.conventions
        if "cd_l1" not in self.columns:
            conventions.pop("CD-L1", None)
        if "cd_s" in self.columns:
            conventions["CD-S, -M, -H"] = (
                "CD-L2 with 25%, 50% and 75% of the shape removed, from 8 viewpoints"
            )
        return [*self.origin.items(), *conventions.items(), *(("note", note) for note in self.notes)]

    def __str__(self) -> str:
        headings = ["category", "samples", *self.columns.values()]
        return as_text([Grid(self.protocol.name, headings, self.rows(), averages=2)], self.lines())


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def equal_shares(groups: Sequence[str]) -> np.ndarray:
    """Return a weight for each sample, such that those of each of its `groups` add up to 1."""
    _, places, counts = np.unique(groups, return_inverse=True, return_counts=True)
    return 1 / counts[places]
