"""Running a network on prepared scans."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sumi_refiner import ops
from sumi_refiner._modes import eval_mode
from sumi_refiner.geometry.axes import upright
from sumi_refiner.geometry.patches import MOST_POINTS
from sumi_refiner.geometry.scenes import looks_like_a_scene
from sumi_refiner.geometry.surface import measure_surface, transform
from sumi_refiner.model import SUMICompletion
from sumi_refiner.pipeline.missing import MOST_GENERATED, Landing, missing_surface
from sumi_refiner.pipeline.scan import NETWORK_POINTS, Scan

SPARSE = 100
LEAST_CERTAINTY = 0.66

_COVERED = 0.015  # of the scan's longest side: a generated point this near the scan adds little to it


class Generated(NamedTuple):
    """What a model adds to a `Scan`, in that scan's network frame.

    Attributes:
        points: (M, 3) float32.
        up: (3,), as given or found.
        certainty: the mean confidence of all that the model added to a partial view.
        confidence, outline: (M,), and (n, 3) thin points of the same surface. Only a surface head gives them.
    """

    points: np.ndarray
    up: np.ndarray
    certainty: float = 1.0
    confidence: np.ndarray | None = None
    outline: np.ndarray | None = None


def check_options(model: SUMICompletion, count: int | None, sample: bool, has_sensor: bool) -> None:
    if count is not None and not 1 <= count <= MOST_GENERATED:
        raise ValueError(f"count must be from 1 to {MOST_GENERATED:,}, got {count}")
    if not model.surface and (sample or has_sensor):
        option = "sample" if sample else "sensor"
        raise ValueError(f"{option} needs a model with a surface head, as the bundled one has; this has none")


def generate(
    scans: Sequence[Scan],
    model: SUMICompletion,
    *,
    count: int | None = None,
    steps: int | None = None,
    sample: bool = False,
) -> list[Generated]:
    """Complete the scans as one batch."""
    with eval_mode(model):
        if not model.surface:
            return _whole_clouds(scans, model, count or model.config["dense_points"], steps)
        landings, ups = land(scans, model, steps, sample)
    results = []
    for scan, landing, up in zip(scans, landings, ups, strict=True):
        points, confidence, outline, certainty = missing_surface(scan, landing, count=count, sample=sample)
        results.append(Generated(points.numpy(), up, certainty, confidence.numpy(), outline.numpy()))
    return results


def land(
    scans: Sequence[Scan], model: SUMICompletion, steps: int | None, sample: bool
) -> tuple[list[Landing], np.ndarray]:
    """Each scan's landed points, on the CPU, and the (B, 3) directions that were taken to be up."""
    partial = _batch([scan.detail[:MOST_POINTS] for scan in scans], MOST_POINTS, model)
    ups = np.tile([0.0, 1, 0], (len(scans), 1))
    unknown = [row for row, scan in enumerate(scans) if not scan.up_is_known]
    if unknown and model.up_finder is not None:
        ups[unknown] = _finite(model.up_finder(measure_surface(partial[unknown]))).numpy()
    rotations = torch.from_numpy(np.stack([upright(up) for up in ups])).to(partial)
    generators = [_generator(np.random.default_rng(scan.seed)) for scan in scans]
    workings = model(
        transform(partial, rotations),
        num_inference_steps=steps,
        generator=generators,
        sample=sample,
        details=True,
    ).workings
    points = _finite(transform(workings.frame.leave(workings.landed.points), rotations.mT))
    chances = _finite(workings.landed.logits).sigmoid()
    return [Landing(*each) for each in zip(points, chances, workings.landed.closing.cpu(), strict=True)], ups


def choose_generated(candidates: Tensor, scan: Tensor, count: int) -> Tensor:
    """Pick (count, 3) of the model's (M, 3) points: evenly, and first where the (n, 3) `scan` has none."""
    if count == len(candidates):
        return candidates
    gaps = ops.nearest(candidates[None], scan[None])[0][0]
    farthest_first = gaps.argsort(descending=True, stable=True)
    eligible = candidates[farthest_first[: max(count, int((gaps > _COVERED).sum()))]]
    return eligible if len(eligible) == count else eligible[ops.farthest_points(eligible[None], count)[0]]


def _whole_clouds(
    scans: Sequence[Scan], model: SUMICompletion, count: int, steps: int | None
) -> list[Generated]:
    """For a model with no surface head: `count` points of its dense cloud, from enough passes."""
    passes = []
    for number in range(-(-count // model.config["dense_points"])):
        # Each pass sees other points and draws other noise.
        rngs = [np.random.default_rng([scan.seed, number]) for scan in scans]
        seen = [rng.permutation(scan.sample)[:NETWORK_POINTS] for scan, rng in zip(scans, rngs, strict=True)]
        partial, generators = _batch(seen, NETWORK_POINTS, model), list(map(_generator, rngs))
        passes.append(_finite(model(partial, num_inference_steps=steps, generator=generators).dense))
    return [
        Generated(
            choose_generated(candidates, torch.from_numpy(scan.sample), count).numpy(),
            np.eye(3)[1],
        )
        for scan, candidates in zip(scans, torch.cat(passes, dim=1), strict=True)
    ]


def doubts(scan: Scan, generated: Generated) -> tuple[str, ...]:
    """Reasons to doubt the result."""
    if len(scan.sample) < SPARSE:
        return (f"only {len(scan.sample):,} points, so the result is a rough guess",)
    if looks_like_a_scene(torch.from_numpy(scan.sample)):
        return ("it looks like a scene, or an object with its floor: crop it to one object",)
    if generated.certainty < LEAST_CERTAINTY:
        return ("it shows too little to determine the rest; scan another side",)
    return ()


def _batch(clouds: Sequence[np.ndarray], rows: int, model: SUMICompletion) -> Tensor:
    """Always of one length, as each scan has a generator of its own: its batch must not change its result."""
    batch = np.zeros((len(clouds), rows, 3), np.float32)
    for padded, cloud in zip(batch, clouds, strict=True):
        padded[: len(cloud)] = cloud
    return torch.from_numpy(batch).to(next(model.parameters()).device)


def _generator(rng: np.random.Generator) -> torch.Generator:
    return torch.Generator().manual_seed(int(rng.integers(2**63)))


def _finite(output: Tensor) -> Tensor:
    output = output.float().cpu()
    if not output.isfinite().all():
        raise ValueError("the model gave points that are not finite; its weights are damaged or diverged")
    return output
