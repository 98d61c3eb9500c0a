"""Scoring a model, or a folder of its saved predictions, on a split."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor, nn
from tqdm import tqdm

from sumi_refiner._checks import check_count
from sumi_refiner._modes import eval_mode
from sumi_refiner.data.batches import Batch, Draw, load_groups
from sumi_refiner.data.layouts import open_data
from sumi_refiner.data.mvp import mvp_densities
from sumi_refiner.data.predictions import Predicted
from sumi_refiner.data.splits import Split
from sumi_refiner.evaluation.columns import METRICS, sample_scores
from sumi_refiner.evaluation.comparison import Comparison
from sumi_refiner.evaluation.provenance import source_folders
from sumi_refiner.evaluation.scores import Scores
from sumi_refiner.evaluation.selection import Selection, Source, select
from sumi_refiner.refiner import SUMIRefiner


def evaluate(
    model: Callable[..., Any],
    data: Source,
    *,
    split: str | None = None,
    batch_size: int = 8,
    workers: int = 0,
    num_inference_steps: int | None = None,
    limit: int | None = None,
    progress: bool = False,
    **data_options: Any,
) -> Scores:
    """Score any model that maps (B, N, 3) scans to (B, M, 3) clouds, or to a sequence that ends in them.

    The model runs on its own device, in eval mode. Shapes that a run trained it on are left out. In a process
    group, every process must call this: they share the samples, and each gets all the scores.

    Args:
        data: a path, which is opened with the `data_options` of `open_data`; opened data; or one split.
        split: "test", "val" or "all". By default the first of "test", "all" and "val" that the data has.
        num_inference_steps: passed on to the model as a keyword, if given.
        limit: score only this many samples, always the same ones.
    """
    if isinstance(data, str | os.PathLike) and _config(model).get("dense_points") in mvp_densities(
        Path(data)
    ):
        data_options.setdefault("target_points", _config(model)["dense_points"])
    selection = select(data, split, data_options, limit, model)
    if isinstance(model, SUMIRefiner) and not selection.split.has_predictions:
        raise ValueError(
            "a refiner alone completes no scan: use evaluate_refinement, or --predictions --refine"
        )
    return score_model(model, selection, batch_size, workers, num_inference_steps, progress)


def evaluate_predictions(
    folder: str | os.PathLike[str],
    data: Source,
    *,
    split: str | None = None,
    batch_size: int = 8,
    workers: int = 0,
    limit: int | None = None,
    progress: bool = False,
    **data_options: Any,
) -> Scores:
    """Score saved clouds: one file per sample, named after it or, if it is its shape's only one, the shape.

    They are in the frame of the data's own files, and on ShapeNet in the unit ball, as the scans are.
    """
    selection = _select_stored(data, split, data_options, limit, None)
    # The hosts' code counts padding for the F-score, and a benchmark's figures must be theirs.
    samples = Predicted(selection.split, Path(folder), keep_padding=selection.split.protocol.is_benchmark)
    scores = _score_saved(selection._replace(split=samples), batch_size, workers, progress)
    # No scan took part.
    sampling = {name: text for name, text in scores.sampling.items() if name != "scans"}
    return replace(scores, point_counts=scores.point_counts * [0, 1, 1], sampling=sampling)


def evaluate_refinement(
    folder: str | os.PathLike[str],
    data: Source,
    model: nn.Module | None = None,
    *,
    split: str | None = None,
    batch_size: int = 8,
    workers: int = 0,
    num_inference_steps: int | None = None,
    limit: int | None = None,
    progress: bool = False,
    **data_options: Any,
) -> Comparison:
    """Score the saved clouds of `evaluate_predictions` before and after `model`, by default the bundled one.

    The refiner sees each scan whole. Padding is dropped from the predictions before either score.
    """
    model = SUMIRefiner.from_pretrained() if model is None else model
    selection = _select_stored(data, split, data_options, limit, model)
    selection = selection._replace(split=Predicted(selection.split.stored_scans(), Path(folder)))
    before = _score_saved(selection, batch_size, workers, progress)
    after = score_model(model, selection, batch_size, workers, num_inference_steps, progress)
    return Comparison(before, replace(after, origin=before.origin | after.origin))


def score_model(
    model: Callable[..., Any],
    selection: Selection,
    batch_size: int,
    workers: int,
    steps: int | None = None,
    progress: bool = False,
) -> Scores:
    """Score `model` on exactly the samples of `selection`."""
    options = {} if steps is None else {"num_inference_steps": steps}
    network = model if isinstance(model, nn.Module) else nn.Module()
    device = next((weight.device for weight in network.parameters()), torch.device("cpu"))
    with eval_mode(network):
        scores = _score(
            selection,
            lambda batch: final_clouds(model, batch, **options),
            device,
            batch_size,
            workers,
            progress,
        )

    origin, scheduler = {}, None
    if folders := source_folders(model):
        origin["model"] = ", ".join(map(str, folders))
    for refiner in (module for module in network.modules() if isinstance(module, SUMIRefiner)):
        steps = refiner.config["num_inference_steps"] if steps is None else steps
        scheduler = None if refiner.scheduler is None else type(refiner.scheduler).__name__
    if _config(model).get("frame") == "scan":
        note = "scores are of the network's dense cloud, without the measured points that `complete` keeps"
        scores = replace(scores, notes=(note, *scores.notes))
    return replace(scores, steps=steps, scheduler=scheduler, origin=origin | scores.origin)


def final_clouds(model: Callable[..., Any], batch: Batch, **options: Any) -> Tensor:
    """Return the (B, M, 3) result of a network on the scans, or of a refiner on their predictions."""
    if batch.prediction is None:
        output = model(batch.partial, **options)
    else:
        output = model(batch.prediction, partial=batch.partial, **options)
    dense = output if isinstance(output, Tensor) else output[-1]
    if dense.ndim != 3 or dense.shape[::2] != (len(batch.partial), 3):
        raise ValueError(
            f"the model must return ({len(batch.partial)}, M, 3) clouds, got {tuple(dense.shape)}"
        )
    return dense


def _config(model: object) -> dict[str, Any]:
    config = getattr(model, "config", None)
    return config if isinstance(config, dict) else {}


def _select_stored(
    data: Source, split: str | None, options: dict[str, Any], limit: int | None, model: object
) -> Selection:
    if options.get("scan_points") is not None:
        raise ValueError("scan_points does not apply to saved predictions, whose scans are already chosen")
    if isinstance(data, str | os.PathLike) and "views" in open_data(data).options:
        options = {"turn": False, "views": 1} | options
    if isinstance(data, Split):
        split = split or data.name  # So that a training split is refused.
    return select(data, split, options, limit, model)


def _score_saved(selection: Selection, batch_size: int, workers: int, progress: bool) -> Scores:
    samples = selection.split
    assert isinstance(samples, Predicted)
    samples.require(selection.rows)
    scores = _score(
        selection, lambda batch: batch.prediction, torch.device("cpu"), batch_size, workers, progress
    )
    return replace(scores, origin={"saved predictions": str(samples.folder)} | scores.origin)


def _score(
    selection: Selection,
    predict: Callable[[Batch], Any],
    device: torch.device,
    batch_size: int,
    workers: int,
    progress: bool,
) -> Scores:
    check_count("batch_size", batch_size)
    samples, rows = selection.split, selection.rows
    grouped = distributed.is_available() and distributed.is_initialized()
    rank, processes = (distributed.get_rank(), distributed.get_world_size()) if grouped else (0, 1)
    draws = [Draw(row) for row in rows[rank::processes]]
    groups = [draws[start : start + batch_size] for start in range(0, len(draws), batch_size)]

    scored: dict[int, list[float]] = {}
    failure = None
    try:
        loaded = load_groups(samples, groups, workers, device)
        hidden = None if progress and rank == 0 else True  # None hides the bar where there is no terminal.
        for batches in tqdm(loaded, "scoring", len(groups), leave=False, unit="batch", disable=hidden):
            for batch in batches:
                for draw, *clouds in zip(
                    batch.draws, batch.partial, predict(batch), batch.target, strict=True
                ):
                    scored[draw.row] = _sample_row(samples, draw.row, *clouds)
    except ValueError as error:
        if processes == 1:
            raise
        failure = str(error)  # The other processes must hear of it, or they would wait for this one.
    if processes > 1:
        shares: list[Any] = [None] * processes
        distributed.all_gather_object(shares, (scored, failure))
        for share, failure in shares:
            if failure is not None:
                raise ValueError(failure)
            scored |= share

    table = np.array([scored[row] for row in rows])
    return Scores(
        samples.protocol,
        selection.name,
        [samples.labels[row] for row in rows],
        per_sample=dict(zip(METRICS, table[:, 3:].T, strict=True)),
        point_counts=table[:, :3].astype(int),
        sampling=samples.conventions,
        origin={"training shapes": selection.training_shapes} if selection.training_shapes else {},
        notes=selection.notes,
    )


def _sample_row(samples: Split, row: int, scan: Tensor, prediction: Tensor, target: Tensor) -> list[float]:
    """Return the point counts of a sample's three (n, 3) clouds, and then its scores."""
    if not prediction.isfinite().all() or not prediction.any():
        raise ValueError(
            f"the prediction for sample {samples.labels[row].name} is not finite, or is all zeros"
        )
    target = target[: samples.distinct_target_rows(row)]
    counts = [int(cloud.any(dim=1).sum()) for cloud in (scan, prediction)]
    return [*counts, len(target), *sample_scores(prediction.float(), target, samples.protocol)]
