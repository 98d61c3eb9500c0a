"""Scoring a model, or a folder of its saved predictions, on a split."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as distributed
from torch import Tensor, nn
from tqdm import tqdm

from sumi_refiner._checks import check_count
from sumi_refiner._modes import eval_mode
from sumi_refiner.data.batches import Batch, Draw, load_batches
from sumi_refiner.data.layouts import open_data
from sumi_refiner.data.mvp import mvp_densities
from sumi_refiner.data.splits import Data, Split
from sumi_refiner.io import read_cloud
from sumi_refiner.io.folders import files_by_name, some
from sumi_refiner.metrics import chamfer_l1, chamfer_l2, f_score
from sumi_refiner.refiner import SUMIRefiner
from sumi_refiner.training.scores import F_THRESHOLD, METRICS, Scores

Source = str | os.PathLike[str] | Data | Split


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

    The model runs on its own device, in eval mode. In a process group, every process must call this: they
    share the samples, and each gets all the scores.

    Args:
        data: a path, which is opened with the `data_options` of `open_data`; opened data; or one split.
        split: "test", "val" or "all". By default the first of "test", "all" and "val" that the data has.
        num_inference_steps: passed on to the model as a keyword, if given.
        limit: score only this many samples, always the same ones.
    """
    config = getattr(model, "config", None)
    config = config if isinstance(config, dict) else {}
    if isinstance(data, str | os.PathLike) and config.get("dense_points") in mvp_densities(Path(data)):
        data_options.setdefault("target_points", config["dense_points"])
    samples = _split_of(data, split, data_options)
    options = {} if num_inference_steps is None else {"num_inference_steps": num_inference_steps}

    def predict(batch: Batch) -> Tensor:
        return final_clouds(model, batch, **options)

    network = model if isinstance(model, nn.Module) else nn.Module()
    device = next((weight.device for weight in network.parameters()), torch.device("cpu"))
    refiners = (module for module in network.modules() if isinstance(module, SUMIRefiner))
    own_steps = (refiner.config["num_inference_steps"] for refiner in refiners)
    steps = next(own_steps, None) if num_inference_steps is None else num_inference_steps
    notes = []
    if config.get("frame") == "scan":
        notes.append(
            "scores are of the network's dense cloud, without the measured points that `complete` keeps"
        )
    with eval_mode(network):
        return _score(samples, predict, device, batch_size, workers, limit, progress, steps, notes)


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


def evaluate_predictions(
    folder: str | os.PathLike[str],
    data: Source,
    *,
    split: str | None = None,
    workers: int = 0,
    limit: int | None = None,
    progress: bool = False,
    **data_options: Any,
) -> Scores:
    """Score saved clouds: a file a sample, named after it or, if it is its shape's only one, the shape.

    They are in the frame of the data's own files, and on ShapeNet in the unit ball, as the scans are.
    """
    if isinstance(data, str | os.PathLike):
        data_options = {"turn": False, "views": 1} | data_options
    samples = _split_of(data, split, data_options)
    files = files_by_name(Path(folder))
    if len({label.shape for label in samples.labels}) == len(samples):
        files = {label.name: files[label.shape] for label in samples.labels if label.shape in files} | files
    missing = {samples.labels[row].name for row in _chosen_rows(samples, limit)} - files.keys()
    if missing:
        raise ValueError(f"{folder} lacks a prediction for {some(missing)}. It has: {some(files.values())}")

    def predict(batch: Batch) -> list[Tensor]:
        row = batch.draws[0].row
        points = read_cloud(Path(folder) / files[samples.labels[row].name]).points
        return [torch.from_numpy(samples.to_sample_frame(row, points))]

    notes = ["scores are of saved predictions"]
    return _score(samples, predict, torch.device("cpu"), 1, workers, limit, progress, None, notes)


def _split_of(data: Source, name: str | None, options: dict[str, Any]) -> Split:
    if isinstance(data, str | os.PathLike):
        data = open_data(data, **options)
    elif options:
        raise ValueError(f"{', '.join(options)} cannot be applied to data that is already open")
    if isinstance(data, Split):
        return data
    if name == "train":
        raise ValueError("the train split is augmented at random and has no score; use test, val or all")
    return data.split(name or next((known for known in ("test", "all") if known in data.openers), "val"))


def _chosen_rows(samples: Split, limit: int | None) -> list[int]:
    if limit is not None:
        check_count("limit", limit)
    return sorted(np.random.default_rng(0).permutation(len(samples))[:limit].tolist())


def _score(
    samples: Split,
    predict: Callable[[Batch], Tensor | list[Tensor]],
    device: torch.device,
    batch_size: int,
    workers: int,
    limit: int | None,
    progress: bool,
    steps: int | None,
    notes: list[str],
) -> Scores:
    check_count("batch_size", batch_size)
    rows = _chosen_rows(samples, limit)
    grouped = distributed.is_available() and distributed.is_initialized()
    rank, processes = (distributed.get_rank(), distributed.get_world_size()) if grouped else (0, 1)
    draws = [Draw(row) for row in rows[rank::processes]]
    batches = [draws[start : start + batch_size] for start in range(0, len(draws), batch_size)]

    scored: dict[int, list[float]] = {}
    points, failure = (0, 0, 0), None
    try:
        loaded = load_batches(samples, batches, workers, device)
        hidden = None if progress and rank == 0 else True  # None hides the bar where there is no terminal.
        for batch in tqdm(loaded, "scoring", len(batches), leave=False, unit="batch", disable=hidden):
            for draw, prediction, target in zip(batch.draws, predict(batch), batch.target, strict=True):
                if not prediction.isfinite().all() or not prediction.any():
                    name = samples.labels[draw.row].name
                    raise ValueError(f"the prediction for sample {name} is not finite, or is all zeros")
                if not scored:
                    points = (batch.partial.shape[1], len(prediction), len(target))
                scored[draw.row] = _sample_scores(prediction.float(), target)
    except ValueError as error:
        if processes == 1:
            raise
        failure = str(error)  # The other processes must hear of it, or they would wait for this one.
    if processes > 1:
        shares: list[Any] = [None] * processes
        distributed.all_gather_object(shares, (scored, points, failure))
        for share, _, failure in shares:
            if failure is not None:
                raise ValueError(failure)
            scored |= share
        points = shares[0][1]

    protocol = samples.protocol
    if len(rows) < len(samples):
        notes.append(f"only {len(rows):,} of the split's {len(samples):,} samples were scored")
    if samples.name == "test" and protocol.test_samples not in (None, len(samples)):
        notes.append(
            f"the published test split has {protocol.test_samples:,} samples, so this is not its score"
        )
    table = np.array([scored[row] for row in rows]) * [1000, protocol.cd_l2_multiplier, 1]
    labels = [samples.labels[row] for row in rows]
    return Scores(
        protocol, samples.name, labels, dict(zip(METRICS, table.T, strict=True)), points, steps, tuple(notes)
    )


def _sample_scores(prediction: Tensor, target: Tensor) -> list[float]:
    """Score one (N, 3) cloud, alone so that no sum depends on the batch.

    Some hosts append their zero-padded input. As in their code, such rows count for the F-score only.
    """
    real = prediction[prediction.any(dim=1)][None]
    scores = [
        chamfer_l1(real, target[None]),
        chamfer_l2(real, target[None]),
        f_score(prediction[None], target[None], F_THRESHOLD),
    ]
    return torch.cat(scores).tolist()
