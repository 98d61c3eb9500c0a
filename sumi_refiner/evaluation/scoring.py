"""Scoring one method on its samples, in one process or in several."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch.distributed as distributed
from torch import Tensor
from tqdm import tqdm

from sumi_refiner._checks import check_count
from sumi_refiner._modes import eval_mode
from sumi_refiner.data.batches import Draw, load_groups
from sumi_refiner.data.predictions import Predicted
from sumi_refiner.data.splits import stable_hash
from sumi_refiner.evaluation.columns import chosen_metrics, sample_scores, without_padding
from sumi_refiner.evaluation.kitti import Track
from sumi_refiner.evaluation.methods import Method, model_config
from sumi_refiner.evaluation.provenance import source_folders
from sumi_refiner.evaluation.scores import Scores
from sumi_refiner.evaluation.selection import Selection
from sumi_refiner.refiner import SUMIRefiner

# A sample's row, and its (n, 3) scan, prediction and target.
Outcome = tuple[int, Tensor, Tensor, Tensor]


def score_method(
    method: Method,
    batch_size: int,
    workers: int,
    metrics: Sequence[str] | None = None,
    cars: Tensor | None = None,
    steps: int | None = None,
    progress: bool = False,
) -> Scores:
    """Score `method` on exactly the samples of its selection. `cars` is (K, M, 3), for KITTI's MMD."""
    check_count("batch_size", batch_size)
    selection = method.selection
    samples, rows = selection.split, selection.rows
    metrics = metrics or chosen_metrics(samples.protocol)
    grouped = distributed.is_available() and distributed.is_initialized()
    rank, processes = (distributed.get_rank(), distributed.get_world_size()) if grouped else (0, 1)

    scored: dict[int, list[float]] = {}
    failure = None
    try:
        share = _share(selection, rank, processes)
        made = outcomes(method, share, batch_size, workers, steps)
        hidden = None if progress and rank == 0 else True  # None hides the bar where there is no terminal.
        with eval_mode(method.network):
            shown = tqdm(made, "scoring", len(share), leave=False, unit="sample", disable=hidden)
            scored = dict(_sample_rows(method, shown, metrics, cars))
    except ValueError as error:
        if processes == 1:
            raise
        failure = str(error)  # The other processes must hear of it, or they would wait for this one.
    if processes > 1:
        shares: list[Any] = [None] * processes
        distributed.all_gather_object(shares, (scored, failure))
        for theirs, failure in shares:
            if failure is not None:
                raise ValueError(failure)
            scored |= theirs

    table = np.array([scored[row] for row in rows])
    scores = Scores(
        samples.protocol,
        selection.name,
        [samples.labels[row] for row in rows],
        per_sample=dict(zip(metrics, table[:, 3:].T, strict=True)),
        point_counts=table[:, :3].astype(int),
        sampling={
            name: text for name, text in samples.conventions.items() if method.reads_scans or name != "scans"
        },
        notes=selection.notes,
    )
    return _described(scores, method, steps)


def outcomes(
    method: Method, rows: Sequence[int], batch_size: int = 1, workers: int = 0, steps: int | None = None
) -> Iterator[Outcome]:
    """Run `method` on its samples of the ascending `rows`. Only a prediction keeps any padding."""
    samples = method.selection.split
    groups = [list(map(Draw, rows[start : start + batch_size])) for start in range(0, len(rows), batch_size)]
    for batches in load_groups(samples, groups, workers, method.device):
        made = {
            draw.row: clouds
            for batch in batches
            for draw, *clouds in zip(
                batch.draws, batch.partial, method.predict(batch, steps), batch.target, strict=True
            )
        }
        for row, (scan, prediction, target) in sorted(made.items()):
            if not prediction.isfinite().all() or not prediction.any():
                raise ValueError(
                    f"the prediction for sample {samples.labels[row].name} is not finite, or is all zeros"
                )
            distinct = samples.distinct_target_rows(row) if samples.protocol.has_targets else 0
            yield row, without_padding(scan), prediction.float(), target[:distinct]


def _sample_rows(
    method: Method, made: Iterable[Outcome], metrics: Sequence[str], cars: Tensor | None
) -> Iterator[tuple[int, list[float]]]:
    """Yield each sample's row, with the point counts of its three clouds and then its scores."""
    samples, track = method.selection.split, Track()
    for row, scan, prediction, target in made:
        real = without_padding(prediction)
        references: dict[str, Tensor | None] = {"target": target[None]}
        if not samples.protocol.has_targets:
            previous = track.advance(samples.labels[row], real[None])
            references = {"scan": scan[None], "cars": cars, "previous": previous}
        counts = [len(scan) if method.reads_scans else 0, len(real), len(target)]
        yield row, [*counts, *sample_scores(metrics, prediction, references, samples.protocol)]


def _share(selection: Selection, rank: int, processes: int) -> Sequence[int]:
    samples = selection.split
    if samples.protocol.has_targets:
        return selection.rows[rank::processes]
    # Consistency needs all frames of a car in one process.
    return [row for row in selection.rows if stable_hash(samples.labels[row].shape) % processes == rank]


def _described(scores: Scores, method: Method, steps: int | None) -> Scores:
    """Add what was scored."""
    origin, scheduler, notes = {}, None, scores.notes
    if isinstance(samples := method.selection.split, Predicted):
        origin["saved predictions"] = str(samples.folder)
    if folders := source_folders(method.model):
        origin["model"] = ", ".join(map(str, folders))
    if method.selection.training_shapes:
        origin["training shapes"] = method.selection.training_shapes
    for refiner in (module for module in method.network.modules() if isinstance(module, SUMIRefiner)):
        steps = refiner.config["num_inference_steps"] if steps is None else steps
        scheduler = None if refiner.scheduler is None else type(refiner.scheduler).__name__
    if model_config(method.model).get("frame") == "scan":
        note = "scores are of the network's dense cloud, without the measured points that `complete` keeps"
        notes = (note, *notes)
    steps = None if method.model is None else steps
    return replace(scores, steps=steps, scheduler=scheduler, origin=origin, notes=notes)
