"""Completed scans side by side, seen from a side that shows both what was measured and what was added."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from sumi_refiner import CompletedScan, view
from sumi_refiner.geometry.axes import camera_axes, upright
from sumi_refiner.geometry.box import Box


def draw_results(
    path: Path, titles: Sequence[str], results: Sequence[CompletedScan], meshes: Sequence[np.ndarray] = ()
) -> None:
    """A column for each result: the scan, its completion from two sides and, if given, points of its mesh."""
    rows = ("scan", "completed", "from behind", "mesh")[: 4 if meshes else 3]
    figure = Figure(figsize=(1.5 * len(results) + 0.3, 1.5 * len(rows) + 0.3), layout="constrained")
    blank = {"xticks": [], "yticks": [], "frame_on": False}
    columns = figure.subplots(len(rows), len(results), subplot_kw=blank, squeeze=False).T
    for number, (title, result, panels) in enumerate(zip(titles, results, columns, strict=True)):
        level = upright(result.up)
        box = Box.around(result.points @ level)
        points = 1.35 * box.enter(result.points @ level)
        scan, added = points[~result.generated], points[result.generated]
        x, _, z = scan.mean(axis=0) - (added.mean(axis=0) if len(added) else 0)
        shown = [([scan], 1.1), ([scan, added], 1.1), ([scan, added], 3.6)]
        shown += [([1.35 * box.enter(meshes[number] @ level)], 3.6)] if meshes else []
        for row, (panel, (clouds, turn)) in enumerate(zip(panels, shown, strict=True)):
            camera = camera_axes(np.arctan2(x, z) + turn, 0.4).T * [1, -1, 1]
            colours = (
                [(170, 175, 180)]
                if row == 3
                else [view.MEASURED_COLOUR, view.GENERATED_COLOUR][: len(clouds)]
            )
            panel.imshow(view._render([cloud @ camera for cloud in clouds], colours))
            panel.set_ylabel(rows[row] * (number == 0))
        panels[0].set_title(title, fontsize=10)
    figure.savefig(path, dpi=110)
