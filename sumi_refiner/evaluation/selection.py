"""Which samples an evaluation scores: never those of a shape that the model learned from."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sumi_refiner._checks import check_count
from sumi_refiner.data.layouts import open_data
from sumi_refiner.data.splits import Data, Split
from sumi_refiner.evaluation.provenance import Provenance, among, provenance_of

Source = str | os.PathLike[str] | Data | Split


class Selection(NamedTuple):
    """The `rows` of `split` to score, what to call them, and what a table says of the model's training."""

    split: Split
    rows: Sequence[int]
    name: str
    training_shapes: str | None = None
    notes: tuple[str, ...] = ()


def select(
    source: Source, name: str | None, options: dict[str, Any], limit: int | None, model: object = None
) -> Selection:
    """Choose at most `limit` samples of the split `name`, opening a path with `options`."""
    data = source
    if isinstance(data, str | os.PathLike):
        data = open_data(data, **options)
    elif options:
        raise ValueError(f"{', '.join(options)} cannot be applied to data that is already open")
    split = _split(data, name)

    records = provenance_of(model, Path(data.path) if isinstance(data, Data) else None)
    rows = unseen_rows(split, records)
    unseen = {split.labels[row].shape for row in rows}
    seen = {label.shape for label in split.labels} - unseen
    if not rows:
        raise ValueError(
            f"the model was trained on every shape of the {split.name} split, so there is no held-out score; "
            "name data that it has not seen"
        )
    if isinstance(data, Data) and data is not source:
        _check_pose(data, split, records, options)

    title = split.name
    if seen and name is None and isinstance(data, Data) and title == "all":
        held_out = {label.shape for label in data.val.labels} == unseen
        title = "val" if held_out else title
    training_shapes = f"{len(seen):,} left out" if seen else "none among these" if records else "not recorded"
    chosen = [rows[place] for place in limited(len(rows), limit)]
    notes = []
    if len(chosen) < len(rows):
        notes.append(f"only {len(chosen):,} of the split's {len(rows):,} samples were scored")
    if split.name == "test" and (published := split.protocol.test_samples) not in (None, len(rows)):
        notes.append(f"the published test split has {published:,} samples, so this is not its score")
    return Selection(split, chosen, title, None if model is None else training_shapes, tuple(notes))


def unseen_rows(split: Split, records: Sequence[Provenance]) -> list[int]:
    """Return the rows of `split` whose shape none of `records` trained on."""
    identities = split.identities() if records else {}
    known = among(list(identities.values()), [shape for record in records for shape in record.trained])
    seen = {shape for shape, is_known in zip(identities, known, strict=True) if is_known}
    return [row for row, label in enumerate(split.labels) if label.shape not in seen]


def limited(count: int, limit: int | None) -> list[int]:
    """Return at most `limit` of `count` rows, always the same ones."""
    if limit is not None:
        check_count("limit", limit)
    return sorted(np.random.default_rng(0).permutation(count)[:limit].tolist())


def _split(data: Data | Split, name: str | None) -> Split:
    if name == "train":
        raise ValueError("the train split is augmented at random and has no score; use test, val or all")
    if isinstance(data, Split):
        if name not in (None, data.name):
            raise ValueError(f"split={name!r} cannot be applied to the {data.name} split")
        return data
    return data.split(name or next((known for known in ("test", "all") if known in data.openers), "val"))


def _check_pose(data: Data, split: Split, records: list[Provenance], given: dict[str, Any]) -> None:
    """Samples must not depend on the model, or two tables of one folder could not be compared.

    So where a run saw this data in another pose than the default, the user has to say which is meant.
    """
    for record in records:
        pose = {
            name: value
            for name, value in record.pose.items()
            if given.get(name) is None and value != data.options.get(name, value)
        }
        if pose and _is_data_of(record, data, split):
            flags = " ".join(f"--up {value}" if name == "up" else "--no-turn" for name, value in pose.items())
            keywords = ", ".join(f"{name}={value!r}" for name, value in pose.items())
            raise ValueError(
                f"the model was trained on this data with {flags} ({keywords}); pass that here too, "
                "and for every model that you compare it with"
            )


def _is_data_of(record: Provenance, data: Data, split: Split) -> bool:
    # A test split shares no shape with the run, but the validation split beside it does.
    shapes = data.val if split.name == "test" and "val" in data.openers else split
    return any(among(list(shapes.identities().values()), record.trained + record.validated))
