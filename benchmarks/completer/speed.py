"""A warm `complete` with the bundled network: python -m benchmarks.completer.speed"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.timing import Row, measure, print_table
from sumi_refiner import complete, complete_scans
from sumi_refiner.data.augment import block
from sumi_refiner.data.simulate import demo_scan
from sumi_refiner.geometry.shape import surface_points


def rows() -> Iterator[Row]:
    view, dense = (
        demo_scan(),
        surface_points(block((1, 0.6, 0.7), (0, 0, 0), 8), 60_000, np.random.default_rng(0)),
    )
    works = {
        f"`complete`, a view of {len(view):,} points": partial(complete, view),
        "the same, with `up` given": partial(complete, view, up="y"),
        "`complete_scans`, the same view": partial(complete_scans, [view]),
        "`complete`, 60,000 points less a hole": partial(
            complete, dense[np.linalg.norm(dense - dense[0], axis=1) > 0.15]
        ),
    }
    for work, seconds in zip(works, measure(*works.values(), seconds=2), strict=True):
        yield Row(work, seconds)


if __name__ == "__main__":
    print_table(rows())
