"""The figure that goes with a table: the same methods, drawn on a few samples."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sumi_refiner import view
from sumi_refiner._modes import eval_mode
from sumi_refiner.evaluation.columns import without_padding
from sumi_refiner.evaluation.methods import Contenders, Refiners, open_methods
from sumi_refiner.evaluation.scoring import outcomes
from sumi_refiner.evaluation.selection import Selection, Source
from sumi_refiner.io.folders import some

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROWS = 6


def draw(
    methods: Contenders,
    data: Source,
    path: str | os.PathLike[str] | None = None,
    *,
    refine: Refiners = False,
    samples: Sequence[str] | None = None,
    azimuth: float = view.AZIMUTH,
    elevation: float = view.ELEVATION,
    split: str | None = None,
    **data_options: Any,
) -> "Figure":
    """Draw a row for each sample, with a column for its scan, each method and the truth, by `view.grid`.

    `methods`, `data`, `refine`, `split` and the `data_options` are those of `compare`.

    Args:
        samples: the names of samples or of shapes. By default six, from the categories in turn, by no score.
    """
    opened = open_methods(methods, refine, data, split, None, data_options)
    selection = next(iter(opened.values())).selection
    rows = _varied(selection) if samples is None else _named(selection, samples)
    scans, truths = {}, {}
    results: dict[str, dict[int, np.ndarray]] = {name: {} for name in opened}
    for name, method in opened.items():
        with eval_mode(method.network):
            for row, *clouds in outcomes(method, rows):
                arrays = (without_padding(cloud).cpu().numpy() for cloud in clouds)
                scans[row], results[name][row], truths[row] = arrays
    return view.grid(
        {name: [clouds[row] for row in rows] for name, clouds in results.items()},
        path,
        scans=[scans[row] for row in rows],
        truths=[truths[row] for row in rows] if selection.split.protocol.has_targets else None,
        names=[selection.split.labels[row].name for row in rows],
        azimuth=azimuth,
        elevation=elevation,
    )


def _varied(selection: Selection) -> list[int]:
    """One sample of each of a few shapes, always the same ones."""
    labels = selection.split.labels
    by_category: dict[str, dict[str, int]] = {}
    for row in np.random.default_rng(0).permutation(selection.rows).tolist():
        by_category.setdefault(labels[row].category, {}).setdefault(labels[row].shape, row)
    turns = [(turn, row) for shapes in by_category.values() for turn, row in enumerate(shapes.values())]
    return sorted(row for _, row in sorted(turns, key=lambda pair: pair[0])[:_ROWS])


def _named(selection: Selection, names: Sequence[str]) -> list[int]:
    labels = selection.split.labels
    known = {labels[row].shape: row for row in reversed(selection.rows)}
    known |= {labels[row].name: row for row in selection.rows}
    if unknown := set(names) - set(known):
        raise ValueError(
            f"the {selection.name} split has no held-out sample {some(unknown)}. "
            f"It has: {some(labels[row].name for row in selection.rows)}"
        )
    return [known[name] for name in names]
