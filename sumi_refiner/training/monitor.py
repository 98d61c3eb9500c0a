"""What a run shows of itself: a progress bar, a line per validation, TensorBoard's curves and pictures."""

import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from sumi_refiner._modes import eval_mode
from sumi_refiner.data.batches import Draw, load_batches
from sumi_refiner.data.splits import Split
from sumi_refiner.evaluation.methods import final_clouds
from sumi_refiner.geometry.axes import camera_axes

CURVE_EVERY = 10
PICTURED_SAMPLES = 3
# A camera turned 35 degrees and looking down by 20, as the two axes of its image.
_CAMERA = camera_axes(*np.radians([35, 20]))[:2]


class Monitor:
    """Reports the steps from `first_step` up to `steps`, which is None where a run's length is a time."""

    def __init__(self, logs: Path, first_step: int, steps: int | None, progress: bool) -> None:
        # What a killed run logged after its last checkpoint is about to happen again.
        self._board = SummaryWriter(str(logs), purge_step=first_step + 1 if first_step else 0)
        self._bar = tqdm(
            desc="training",
            total=steps,
            initial=first_step,
            unit="step",
            smoothing=0.02,
            disable=None if progress else True,
        )
        self._first_step, self._steps, self._progress = first_step, steps, progress
        self._start = time.monotonic()
        self._recent: dict[str, list[float]] = defaultdict(list)

    def stepped(self, step: int, figures: dict[str, float]) -> None:
        self._bar.update()
        for name, value in figures.items():
            self._recent[name].append(value)
        if step % CURVE_EVERY == 0 or step == self._steps:
            for name, values in self._recent.items():
                self._board.add_scalar(f"train/{name}", np.mean(values), step)
            if "loss" in self._recent:
                self._bar.set_postfix(loss=f"{np.mean(self._recent['loss']):.4f}", refresh=False)
            self._recent.clear()

    def validated(self, step: int, scores: dict[str, float], best: bool) -> None:
        for name, value in scores.items():
            self._board.add_scalar(f"val/{name}", value, step)
        line = f"step {step:,}" + (f" of {self._steps:,}" if self._steps else "")
        line += f": validation CD-L1 {scores['cd_l1']:.3f}, "
        line += f"CD-L2 {scores['cd_l2']:.3f}, F-score {scores['f_score']:.3f}{' (best)' * best}"
        if self._steps and self._first_step < step < self._steps:
            left = (time.monotonic() - self._start) / (step - self._first_step) * (self._steps - step)
            line += f"; {tqdm.format_interval(left)} left"
        self.say(line)

    def say(self, line: str) -> None:
        if self._progress:
            tqdm.write(line, file=sys.stderr)

    def picture(self, step: int, model: Any, split: Split, device: torch.device) -> None:
        """Draw a few samples of `split`, a row each: the scan, its completion and the target."""
        rows = np.unique(np.linspace(0, len(split) - 1, PICTURED_SAMPLES).astype(int)).tolist()
        figure = Figure(figsize=(7.5, 2.5 * len(rows)))
        panels = figure.subplots(len(rows), 3, sharex="row", sharey="row", squeeze=False)
        batches = load_batches(split, [[Draw(row)] for row in rows], 0, device)
        for row, batch, row_panels in zip(rows, batches, panels, strict=True):
            with eval_mode(model):
                completion = final_clouds(model, batch)
            scan, completion, target = (
                cloud[0].float().cpu() for cloud in (batch.partial, completion, batch.target)
            )
            clouds = {"scan": scan[scan.any(dim=1)], "completion": completion, "target": target}
            for panel, (title, cloud) in zip(row_panels, clouds.items(), strict=True):
                panel.plot(*_CAMERA @ cloud.numpy().T, ".", markersize=1.5, markeredgewidth=0)
                panel.set(title=title if row == 0 else "", aspect="equal")
                panel.set_axis_off()
        self._board.add_figure("val/completions", figure, step)
        self._board.flush()

    def close(self) -> None:
        self._bar.close()
        self._board.close()
