"""The public calls that score models and folders of saved predictions."""

import os
from collections.abc import Sequence
from typing import Any

from torch import nn

from sumi_refiner.data.predictions import Predicted
from sumi_refiner.evaluation.columns import chosen_metrics
from sumi_refiner.evaluation.comparison import Comparison
from sumi_refiner.evaluation.kitti import read_cars
from sumi_refiner.evaluation.methods import Contenders, Model, Refiners, open_methods
from sumi_refiner.evaluation.scores import Scores
from sumi_refiner.evaluation.scoring import score_method
from sumi_refiner.evaluation.selection import Source
from sumi_refiner.evaluation.table import Table


def compare(
    methods: Contenders,
    data: Source,
    *,
    refine: Refiners = False,
    metrics: str | Sequence[str] | None = None,
    cars: str | os.PathLike[str] | None = None,
    split: str | None = None,
    batch_size: int = 8,
    workers: int = 0,
    num_inference_steps: int | None = None,
    limit: int | None = None,
    progress: bool = False,
    **data_options: Any,
) -> Table:
    """Score several methods on the same samples. Shapes that a run trained any of them on are left out.

    A model runs on its own device, in eval mode. In a process group, every process must call this: they share
    the samples, and each gets all the scores.

    Args:
        methods: by name, a model as for `evaluate` or a folder as for `evaluate_predictions`.
        data: a path, which is opened with the `data_options` of `open_data`; opened data; or one split.
        refine: also score each folder after the bundled refiner, or after each of these refiners by name.
        metrics: their names, or "all". By default "cd_l1", "cd_l2" and "f_score", or those of KITTI.
        cars: the folder of PCN, for KITTI's MMD.
        split: "test", "val" or "all". By default the first of "test", "all" and "val" that the data has.
        num_inference_steps: passed on to each model as a keyword, if given.
        limit: score only this many samples, always the same ones.
    """
    opened = open_methods(methods, refine, data, split, limit, data_options)
    for method in opened.values():  # Before any is scored, which can take hours.
        if isinstance(samples := method.selection.split, Predicted):
            samples.require(method.selection.rows)
    names = chosen_metrics(samples.protocol, metrics, cars is not None)
    if cars is not None and "mmd" not in names:
        raise ValueError("--cars (cars=) is only for the MMD of KITTI, which is not being scored")
    clouds = None if cars is None else read_cars(cars)
    scores = {
        name: score_method(method, batch_size, workers, names, clouds, num_inference_steps, progress)
        for name, method in opened.items()
    }
    return Table(scores, {name: method.base for name, method in opened.items() if method.base is not None})


def evaluate(model: Model, data: Source, **options: Any) -> Scores:
    """Score any model that maps (B, N, 3) scans to (B, M, 3) clouds, or to a sequence that ends in them.

    `data` and the `options` are those of `compare`.
    """
    if not callable(model):
        raise TypeError(
            f"model must be callable, got {type(model).__name__}; evaluate_predictions takes a folder"
        )
    return compare({"model": model}, data, refine=False, **options).methods["model"]


def evaluate_predictions(folder: str | os.PathLike[str], data: Source, **options: Any) -> Scores:
    """Score saved clouds: one file per sample, named after it or, if it is its shape's only one, the shape.

    They are in the frame of the data's own files, except that on ShapeNet and KITTI they are in that of the
    scans that a model is given. `data` and the `options` are those of `compare`.
    """
    return compare({"saved": folder}, data, refine=False, **options).methods["saved"]


def evaluate_refinement(
    folder: str | os.PathLike[str], data: Source, model: nn.Module | None = None, **options: Any
) -> Comparison:
    """Score the saved clouds of `evaluate_predictions` before and after `model`, by default the bundled one.

    The refiner sees each scan whole. Padding is dropped from the predictions before either score.
    """
    table = compare({"saved": folder}, data, refine=True if model is None else {"model": model}, **options)
    return Comparison(*table.methods.values())
