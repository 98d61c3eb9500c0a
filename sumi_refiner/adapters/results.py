"""Find the clouds in whatever a host returns, and put another in one's place."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

# The indices and keys that lead to an item of nested sequences and dicts.
Place = tuple[Any, ...]


def is_cloud(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 3 and 3 in value.shape[1:]


def as_rows(cloud: Tensor) -> Tensor:
    """(B, N, 3) from that or from (B, 3, N)."""
    return cloud if cloud.shape[2] == 3 else cloud.mT


def clouds_in(result: Any, place: Place = ()) -> Iterator[tuple[Place, Tensor]]:
    """Each cloud of `result` as (B, N, 3), after its place."""
    if is_cloud(result):
        yield place, as_rows(result)
    elif isinstance(result, (dict, list, tuple)):
        for key, item in result.items() if isinstance(result, dict) else enumerate(result):
            yield from clouds_in(item, (*place, key))


def find_dense(result: Any, scan: Tensor | None) -> tuple[Place, Tensor]:
    """The largest cloud that is not the (B, P, 3) `scan` again. Of equals in a sequence, the last."""
    clouds = list(clouds_in(result))
    if not clouds:
        raise no_cloud("what forward returns must be or hold", result, "read and write")
    # Comparing waits for the device, so it is done only where the scan could be taken for the largest.
    if len(clouds) > 1 and scan is not None and _most_points(clouds) == scan.shape[1]:
        clouds = [(place, cloud) for place, cloud in clouds if not _same(cloud, scan)] or clouds
    most = _most_points(clouds)
    largest = [(place, cloud) for place, cloud in clouds if cloud.shape[1] == most]
    named = {tuple(key for key in place if not isinstance(key, int)) for place, _ in largest}
    if len(named) > 1:
        places = " and ".join(_spelt(place) for place, _ in largest)
        raise ValueError(
            f"forward returns {places}, of {most:,} points each: "
            "give patch(model, adapter=...) a HostAdapter whose read and write say which to refine"
        )
    return largest[-1]


def with_cloud(result: Any, place: Place, cloud: Tensor) -> Any:
    """A copy of `result` with the (B, N, 3) `cloud` at `place`, in the layout of the one that was there."""
    if not place:
        return cloud if result.shape[2] == 3 else cloud.mT
    items = copy.copy(result) if isinstance(result, dict) else list(result)
    items[place[0]] = with_cloud(result[place[0]], place[1:], cloud)
    return items if isinstance(items, dict) else like(result, items)


def like(sequence: Sequence[Any], items: list[Any]) -> Sequence[Any]:
    """`items` in the kind of `sequence` that the host returns."""
    if hasattr(sequence, "_make"):
        return sequence._make(items)
    return items if isinstance(sequence, list) else tuple(items)


def no_cloud(demand: str, value: Any, methods: str) -> ValueError:
    came = f"of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    return ValueError(
        f"{demand} a (B, N, 3) cloud, but is {came}: "
        f"give patch(model, adapter=...) a HostAdapter with its own {methods}"
    )


def _most_points(clouds: list[tuple[Place, Tensor]]) -> int:
    return max(cloud.shape[1] for _, cloud in clouds)


def _same(cloud: Tensor, scan: Tensor) -> bool:
    return cloud.shape == scan.shape and torch.equal(cloud, scan.to(cloud))


def _spelt(place: Place) -> str:
    return "".join(f"[{key!r}]" for key in place)
