"""Which shapes a model has learned from, so that none of them is scored as held out.

A run keeps the record beside its models. A module that was loaded or trained has that folder as its
`source_folder`.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from sumi_refiner._atomic import atomic_path
from sumi_refiner._pretrained import PROVENANCE_FILE
from sumi_refiner.data.layouts import open_data
from sumi_refiner.data.splits import Data, Identity, naming

_TOLERANCE = 1e-5  # Of a shape's moments: more than saving it in another format or unit changes them.


@dataclass(frozen=True)
class Provenance:
    """The shapes of a run and of the runs that it started from, and its data's `up` and `turn`."""

    trained: list[Identity]
    validated: list[Identity]
    pose: dict[str, Any]

    @classmethod
    def of_data(cls, data: Data, earlier: Sequence["Provenance"] = ()) -> "Provenance":
        trained, validated = (list(split.identities().values()) for split in (data.train, data.val))
        for record in earlier:
            trained += [
                shape
                for shape, again in zip(record.trained, among(record.trained, trained), strict=True)
                if not again
            ]
        return cls(
            trained, validated, {name: data.options[name] for name in ("up", "turn") if name in data.options}
        )

    @classmethod
    def read(cls, folder: Path) -> "Provenance | None":
        file = folder / PROVENANCE_FILE
        if not file.is_file():
            return None
        with naming(file):
            try:
                return cls(**json.loads(file.read_bytes()))
            except TypeError as error:
                raise ValueError("it is not a run's record of its shapes") from error

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_path(folder / PROVENANCE_FILE) as temporary:
            temporary.write_text(json.dumps(asdict(self)) + "\n", encoding="utf-8")


def source_folders(model: object) -> list[Path]:
    """Return the folders that `model` and its parts were loaded from or trained in."""
    modules = model.modules() if isinstance(model, nn.Module) else []
    folders = (getattr(module, "source_folder", None) for module in modules)
    return list(dict.fromkeys(Path(folder) for folder in folders if folder is not None))


def provenance_of(model: object, data_path: Path | None) -> list[Provenance]:
    """Return the records of `model` and its parts, for use on the data at `data_path`."""
    records = (
        Provenance.read(folder) or _reconstructed(folder, data_path) for folder in source_folders(model)
    )
    return [record for record in records if record is not None]


def among(shapes: Sequence[Identity], known: Sequence[Identity]) -> list[bool]:
    """Say for each of `shapes` whether it is one of `known`."""
    names = {shape for shape in known if isinstance(shape, str)}
    moments = np.array(sorted(shape for shape in known if not isinstance(shape, str)))
    firsts = np.ascontiguousarray(moments[:, 0]) if len(moments) else None

    def is_known(shape: Identity) -> bool:
        if isinstance(shape, str) or firsts is None:
            return isinstance(shape, str) and shape in names
        low, high = np.searchsorted(firsts, [shape[0] - _TOLERANCE, shape[0] + _TOLERANCE])
        return bool((np.abs(moments[low:high] - shape) <= _TOLERANCE).all(axis=1).any())

    return [is_known(shape) for shape in shapes]


def _reconstructed(folder: Path, data_path: Path | None) -> Provenance | None:
    """A run without the record still names its data and hashes the names of its samples."""
    file = (folder.parent if folder.name == "last" else folder) / "run.json"
    if not file.is_file():
        return None
    with naming(file):
        try:
            run = json.loads(file.read_bytes())
            origin, fingerprint, settings = Path(run["data"]), run["fingerprint"], run["settings"]
        except (KeyError, TypeError) as error:
            raise ValueError("it is not the record of a run") from error
    for path in filter(None, (origin, data_path)):
        try:
            data = open_data(path)
            data = open_data(path, **{name: settings[name] for name in data.options.keys() & settings.keys()})
            if data.fingerprint() == fingerprint:
                return Provenance.of_data(data)
        except (ValueError, OSError):
            continue  # It is gone, or holds other data now.
    if data_path is not None and data_path.resolve() == origin:
        raise ValueError(
            f"{origin} has changed since {file.parent} trained on it, and that run does not record its "
            "shapes, so none is known to be held out; restore the folder, or name one of new shapes"
        )
    return None
