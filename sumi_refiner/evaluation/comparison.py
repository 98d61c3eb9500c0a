"""Two sets of scores of the same samples, and the change between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sumi_refiner.data.splits import Label
from sumi_refiner.evaluation.columns import METRICS
from sumi_refiner.evaluation.printing import Grid, as_text
from sumi_refiner.evaluation.scores import Scores, equal_shares

_RESAMPLES = 2000
_FEWEST_SHAPES = 5  # With fewer, a bootstrap interval is far too narrow.


class Change(NamedTuple):
    """A relative change of the overall figure, None if that was 0, and its 95% interval if there is one."""

    mean: float | None
    interval: tuple[float, float] | None = None

    def __str__(self) -> str:
        if self.mean is None:
            return "-"
        return f"{self.mean:+.1%} {self.brackets}".strip()

    @property
    def brackets(self) -> str:
        return "({:+.1%} to {:+.1%})".format(*self.interval) if self.interval else ""


def paired_change(before: ArrayLike, after: ArrayLike, labels: Sequence[Label], by_category: bool) -> Change:
    """Compare two scores of each sample. The bootstrap resamples whole shapes, whose scans are alike."""
    shapes = np.unique([label.shape for label in labels], return_inverse=True)[1]
    weights = equal_shares([label.category for label in labels]) if by_category else 1
    old, new = (np.bincount(shapes, weights * np.asarray(scores)) for scores in (before, after))
    if not old.any():
        return Change(None)
    mean = float(new.sum() / old.sum() - 1)
    picks = np.random.default_rng(0).integers(len(old), size=(_RESAMPLES, len(old)))
    bases = old[picks].sum(axis=1)
    if len(old) < _FEWEST_SHAPES or not bases.all():
        return Change(mean)
    low, high = np.quantile(new[picks].sum(axis=1) / bases - 1, [0.025, 0.975]).tolist()
    return Change(mean, (low, high))


@dataclass(frozen=True)
class Comparison:
    """What `evaluate_refinement` returns. `str()` of it is the table."""

    before: Scores
    after: Scores

    def __post_init__(self) -> None:
        if self.before.labels != self.after.labels:
            raise ValueError("only scores of the same samples can be compared")

    def change(self, metric: str | None = None) -> Change:
        """Return the change in `metric`, by default the first that was scored."""
        metric = metric or next(iter(self.before.per_sample))
        before, after = self.before.per_sample[metric], self.after.per_sample[metric]
        rows = np.flatnonzero(~np.isnan(before))
        labels, by_shape = [self.before.labels[row] for row in rows], METRICS[metric].by_shape
        if by_shape:
            labels = [label._replace(category=label.shape) for label in labels]
        return paired_change(before[rows], after[rows], labels, by_shape or self.before.protocol.by_category)

    def to_dict(self) -> dict[str, Any]:
        """Both tables and the changes, ready for `json.dumps`."""
        changes = {metric: self.change(metric)._asdict() for metric in self.before.per_sample}
        return {"before": self.before.to_dict(), "after": self.after.to_dict(), "change": changes}

    def __str__(self) -> str:
        columns = self.after.columns
        headings = [heading for name in columns.values() for heading in (name, "refined")]
        rows = [
            [*before[:2], *(cell for pair in zip(before[2:], after[2:], strict=True) for cell in pair)]
            for before, after in zip(self.before.rows(), self.after.rows(), strict=True)
        ]
        changes = [
            (f"change in {METRICS[name].heading}", str(self.change(name)))
            for name in columns
            if name in METRICS
        ]
        if self.change().interval:
            changes.append(("in brackets", "the 95% interval, from resampling the shapes"))
        lines = [*changes, *self.after.lines()]
        return as_text(
            [Grid(self.after.protocol.name, ["category", "samples", *headings], rows, averages=2)], lines
        )
