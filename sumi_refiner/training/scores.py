"""Scores by sample, their averages, and the table or JSON that reports them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sumi_refiner.data.splits import Label, Protocol

METRICS = ("cd_l1", "cd_l2", "f_score")
F_THRESHOLD = 0.01


@dataclass(frozen=True)
class Scores:
    """What `evaluate` returns. `str()` of it is the table.

    Attributes:
        labels: the name, category, shape and difficulty of each sample.
        per_sample: "cd_l1", "cd_l2" and "f_score", each an array beside `labels`, multiplied as in the table.
        points: the sizes of the first sample's input, output and target.
        steps: the diffusion steps taken, where the model has a SUMI refiner.
    """

    protocol: Protocol
    split: str
    labels: list[Label]
    per_sample: dict[str, np.ndarray]
    points: tuple[int, int, int]
    steps: int | None = None
    notes: tuple[str, ...] = ()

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

    @property
    def categories(self) -> dict[str, dict[str, float]]:
        names = np.array([label.category for label in self.labels])
        return {
            name: {"samples": int((names == name).sum()), **self._means(names == name)}
            for name in sorted(set(names.tolist()))
        }

    def _means(self, chosen: np.ndarray) -> dict[str, float]:
        means = {metric: float(self.per_sample[metric][chosen].mean()) for metric in METRICS}
        levels = np.array([self.labels[row].difficulty for row in np.flatnonzero(chosen)])
        for level in "SMH":
            if level in levels:
                means[f"cd_{level.lower()}"] = float(self.per_sample["cd_l2"][chosen][levels == level].mean())
        return means

    @property
    def conventions(self) -> dict[str, str]:
        """Everything that must agree before two tables can be compared."""
        shapes = len({label.shape for label in self.labels})
        return {
            "split": f"{self.split}, {len(self.labels):,} samples of {shapes:,} shape{'s' * (shapes != 1)}",
            "points": "{:,} in, {:,} out, {:,} in the target".format(*self.points),
            "diffusion steps": "none" if self.steps is None else str(self.steps),
            "frame": self.protocol.frame,
            "CD-L1": "mean distance to the nearest point, averaged over both directions, x 1000",
            "CD-L2": "mean squared distance to the nearest point, summed over both directions, "
            f"x {self.protocol.cd_l2_multiplier}",
            "F-score": f"at a distance of {F_THRESHOLD}, for each sample and then averaged",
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
            "conventions": self.conventions,
            "notes": list(self.notes),
        }

    def __str__(self) -> str:
        columns = {"cd_l1": "CD-L1", "cd_l2": "CD-L2", "f_score": "F-score"}
        conventions = self.conventions
        if any(label.difficulty for label in self.labels):
            columns = {"cd_s": "CD-S", "cd_m": "CD-M", "cd_h": "CD-H", "cd_l2": "CD-L2", "f_score": "F-score"}
            del conventions["CD-L1"]
            conventions["CD-S, -M, -H"] = (
                "CD-L2 with 25%, 50% and 75% of the shape removed, from 8 viewpoints"
            )
        other = (
            ("mean of samples", self.mean_of_samples)
            if self.protocol.by_category
            else ("mean of categories", self.mean_of_categories)
        )
        rows = [["category", "samples", *columns.values()]]
        for name, means in [*self.categories.items(), ("overall", self.overall), other]:
            figures = [f"{means[column]:.3f}" if column in means else "-" for column in columns]
            rows.append([_printable(name), f"{means.get('samples', len(self.labels)):,}", *figures])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
        rule = "-" * len(lines[0])
        return "\n".join(
            [
                _printable(self.protocol.name),
                "",
                lines[0],
                rule,
                *lines[1:-2],
                rule,
                *lines[-2:],
                "",
                *(f"{name}: {text}" for name, text in conventions.items()),
                *(f"note: {note}" for note in self.notes),
            ]
        )


def _printable(name: str) -> str:
    """A folder's name must not move the cursor or start a row of its own."""
    return name if name.isprintable() else ascii(name)
