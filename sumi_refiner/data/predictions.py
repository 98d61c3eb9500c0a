"""Samples joined with the clouds that some network predicted for them."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from sumi_refiner.data.files import split_folders
from sumi_refiner.data.splits import Data, Identity, Sample, Split
from sumi_refiner.io import read_cloud
from sumi_refiner.io.folders import files_by_name, some


class Predicted(Split):
    """The samples of `source`, each with its file of `folder`, in the sample's frame.

    A file is named after its sample or, where the shape has no other, after the shape. The zero rows of a
    file are padding, and are dropped unless `keep_padding`.
    """

    has_predictions = True

    def __init__(self, source: Split, folder: Path, keep_padding: bool = False) -> None:
        if not folder.is_dir():
            raise ValueError(f"{folder} is not a folder of predictions")
        parts = split_folders(folder)
        # A validation split that was held out of train/ has its predictions there too.
        self.folder = parts.get(source.name) or parts.get({"val": "train"}.get(source.name, ""), folder)
        self._found = {source.sample_name(name): file for name, file in files_by_name(self.folder).items()}
        by_shape = source.named_by_shape()
        files = [
            self._found.get(label.name) or self._found.get(by_shape.get(label.name, ""))
            for label in source.labels
        ]

        rows = list(range(len(source)))
        if source.name == "train" and source.protocol.is_benchmark:  # One of a shape's many scans will do.
            covered = {label.shape for label, file in zip(source.labels, files, strict=True) if file}
            rows = [row for row in rows if files[row] or source.labels[row].shape not in covered]
        super().__init__(source.protocol, source.name, [source.labels[row] for row in rows])
        self._source, self._rows, self._keep_padding = source, rows, keep_padding
        self.files = [files[row] for row in rows]

    def require(self, rows: Iterable[int]) -> None:
        if missing := [self.labels[row].name for row in rows if self.files[row] is None]:
            raise ValueError(
                f"{self.folder} lacks a prediction for {some(missing)}. It has: {some(self._found.values())}"
            )

    def _load(self, index: int, rng: np.random.Generator) -> Sample:
        self.require([index])
        row = self._rows[index]
        scan, target = self._source._load(row, rng)
        points = read_cloud(self.folder / str(self.files[index])).points
        # Padding is known as such only before it is moved. Most files have none, which is quick to see.
        real = points if points[:, 0].all() else points[points.any(axis=1)]
        if not (np.isfinite(points).all() and len(real)):
            raise ValueError(f"the prediction for {self.labels[index].name} is not finite, or is all zeros")
        prediction = self._source.to_sample_frame(row, real)
        self._source.check_prediction(prediction, target)
        if self._keep_padding and len(real) < len(points):
            prediction = np.concatenate([prediction, np.zeros((len(points) - len(real), 3))])
        return scan, target, prediction.astype(np.float32)

    @property
    def conventions(self) -> dict[str, str]:
        return self._source.conventions

    def identities(self) -> dict[str, Identity]:
        return self._source.identities()

    def distinct_target_rows(self, index: int) -> int | None:
        return self._source.distinct_target_rows(self._rows[index])


def with_predictions(data: Data, folder: str | os.PathLike[str]) -> Data:
    """Return the splits that train a refiner: each stored scan, whole and unvaried, with its prediction."""

    def predicted(name: str) -> Predicted:
        split = Predicted(data.split(name).stored_scans(), Path(folder))
        split.require(range(len(split)))
        return split

    train, val = predicted("train"), predicted("val")
    if train.folder == val.folder and (shared := set(train.files) & set(val.files)):
        raise ValueError(
            f"{some(map(str, shared))} of {folder} would serve a training and a validation sample of the "
            "same name; put the predictions in train/ and val/"
        )
    splits = {"train": train, "val": val}
    return replace(data, openers={name: partial(splits.__getitem__, name) for name in splits}, _opened={})
