"""The metrics of a table. A new entry of `METRICS` is scored, averaged, compared, printed and explained."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from sumi_refiner.data.splits import Protocol
from sumi_refiner.evaluation.kitti import fidelity, minimal_matching_distance
from sumi_refiner.metrics import Distances, chamfer_l2, dcd, emd

F_THRESHOLD = 0.01
DCD_ALPHA = 1000


class Metric(NamedTuple):
    """One column.

    Attributes:
        score: maps a (1, N, 3) prediction and the (K, M, 3) clouds that it is scored `against` to one number.
        of_distances: whether `score` takes the `Distances` between the two instead, which columns share.
        multiplier: what a kind of data reports it multiplied by.
        counts_padding: whether the benchmarks' own code takes a prediction's zero rows for points.
        against: "target" or, on data that has none, "scan", "cars" or the "previous" frame's prediction.
        on_request: whether it is left out unless it is asked for.
        by_shape: whether the samples of each shape are averaged first.
    """

    heading: str
    score: Callable[..., Tensor]
    definition: str
    multiplier: Callable[[Protocol], int] = lambda _: 1
    counts_padding: bool = False
    against: str = "target"
    on_request: bool = False
    by_shape: bool = False
    higher_is_better: bool = False
    of_distances: bool = False


METRICS = {
    "cd_l1": Metric(
        "CD-L1",
        Distances.chamfer_l1,
        "mean distance to the nearest point, averaged over both directions",
        lambda _: 1000,
        of_distances=True,
    ),
    "cd_l2": Metric(
        "CD-L2",
        Distances.chamfer_l2,
        "mean squared distance to the nearest point, summed over both directions",
        lambda protocol: protocol.cd_l2_multiplier,
        of_distances=True,
    ),
    "f_score": Metric(
        "F-score",
        partial(Distances.f_score, threshold=F_THRESHOLD),
        f"at a distance of {F_THRESHOLD}, for each sample and then averaged",
        counts_padding=True,
        higher_is_better=True,
        of_distances=True,
    ),
    "dcd": Metric(
        "DCD",
        partial(dcd, alpha=DCD_ALPHA),
        f"density-aware Chamfer distance, with alpha {DCD_ALPHA}",
        on_request=True,
    ),
    "emd": Metric(
        "EMD",
        emd,
        "mean distance under a one-to-one matching within 1% of the best, the smaller cloud repeated evenly",
        lambda _: 1000,
        on_request=True,
    ),
    "fidelity": Metric(
        "Fidelity",
        fidelity,
        "mean squared distance from the scan to the nearest predicted point",
        lambda _: 1000,
        against="scan",
    ),
    "mmd": Metric(
        "MMD", minimal_matching_distance, "least CD-L2 to any of PCN's cars", lambda _: 1000, against="cars"
    ),
    "consistency": Metric(
        "Consistency",
        chamfer_l2,
        "CD-L2 between the predictions for a car in consecutive frames, averaged for each car first",
        lambda _: 1000,
        against="previous",
        by_shape=True,
    ),
}


def chosen_metrics(
    protocol: Protocol, asked: str | Sequence[str] | None = None, cars: bool = False
) -> list[str]:
    """Return the names of the metrics that were `asked` for: by name, as "all", or by default."""
    known = [name for name, metric in METRICS.items() if (metric.against == "target") == protocol.has_targets]
    possible = [name for name in known if cars or METRICS[name].against != "cars"]
    if asked is None:
        return [name for name in possible if not METRICS[name].on_request]
    words = asked.split(",") if isinstance(asked, str) else asked
    names = list(dict.fromkeys(word.strip().lower().replace("-", "_") for word in words))
    if names == ["all"]:
        return possible
    if not names or not set(names) <= set(known):
        raise ValueError(
            f"the metrics of {protocol.name} are all, or any of {', '.join(known)}; got {asked!r}"
        )
    if not set(names) <= set(possible):
        raise ValueError("MMD compares with PCN's cars, so it needs the folder of PCN: pass --cars (cars=)")
    return names


def sample_scores(
    names: Iterable[str], prediction: Tensor, references: Mapping[str, Tensor | None], protocol: Protocol
) -> list[float]:
    """Score one (N, 3) cloud, alone so that no sum depends on the batch. NaN stands for no reference."""
    real = without_padding(prediction)  # Some hosts append their zero-padded input.
    padded = prediction if protocol.is_benchmark else real
    searches: dict[tuple[int, str], Distances] = {}

    def scored(metric: Metric) -> float:
        cloud, reference = (padded if metric.counts_padding else real)[None], references[metric.against]
        if reference is None:
            return math.nan
        if not metric.of_distances:
            return metric.score(cloud, reference).item()
        if (key := (cloud.shape[1], metric.against)) not in searches:
            searches[key] = Distances.between(cloud, reference)
        return metric.score(searches[key]).item()

    return [scored(METRICS[name]) * METRICS[name].multiplier(protocol) for name in names]


def without_padding(cloud: Tensor) -> Tensor:
    # Most clouds have none, and a look at one column is far quicker than a look along each row.
    return cloud if cloud[:, 0].count_nonzero() == len(cloud) else cloud[cloud.any(dim=1)]


def scaled(name: str, protocol: Protocol) -> str:
    """Return such as " x 1000", or nothing for a metric that is printed as it is."""
    factor = METRICS[name].multiplier(protocol)
    return f" x {factor}" if factor != 1 else ""


def definitions(names: Iterable[str], protocol: Protocol) -> dict[str, str]:
    """Explain each column by its heading."""
    return {
        METRICS[name].heading: ",".join(filter(None, [METRICS[name].definition, scaled(name, protocol)]))
        for name in names
    }
