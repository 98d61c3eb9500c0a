"""The metrics of a table. A new entry of `METRICS` is scored, averaged, compared, printed and explained."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from sumi_refiner.data.splits import Protocol
from sumi_refiner.metrics import chamfer_l1, chamfer_l2, f_score

F_THRESHOLD = 0.01


class Metric(NamedTuple):
    """One column.

    Attributes:
        score: maps a (1, N, 3) prediction and a (1, M, 3) target to (1,).
        multiplier: what a kind of data reports it multiplied by.
        counts_padding: whether the benchmarks' own code takes a prediction's zero rows for points.
    """

    heading: str
    score: Callable[[Tensor, Tensor], Tensor]
    definition: str
    multiplier: Callable[[Protocol], int] = lambda _: 1
    counts_padding: bool = False


METRICS = {
    "cd_l1": Metric(
        "CD-L1",
        chamfer_l1,
        "mean distance to the nearest point, averaged over both directions",
        lambda _: 1000,
    ),
    "cd_l2": Metric(
        "CD-L2",
        chamfer_l2,
        "mean squared distance to the nearest point, summed over both directions",
        lambda protocol: protocol.cd_l2_multiplier,
    ),
    "f_score": Metric(
        "F-score",
        partial(f_score, threshold=F_THRESHOLD),
        f"at a distance of {F_THRESHOLD}, for each sample and then averaged",
        counts_padding=True,
    ),
}


def sample_scores(prediction: Tensor, target: Tensor, protocol: Protocol) -> list[float]:
    """Score one (N, 3) cloud by every metric, alone so that no sum depends on the batch."""
    real = prediction[prediction.any(dim=1)]  # Some hosts append their zero-padded input.
    padded = prediction if protocol.is_benchmark else real
    return [
        metric.score((padded if metric.counts_padding else real)[None], target[None]).item()
        * metric.multiplier(protocol)
        for metric in METRICS.values()
    ]


def definitions(protocol: Protocol) -> dict[str, str]:
    """Explain each column by its heading."""
    return {
        metric.heading: metric.definition
        + (f", x {factor}" if (factor := metric.multiplier(protocol)) != 1 else "")
        for metric in METRICS.values()
    }
