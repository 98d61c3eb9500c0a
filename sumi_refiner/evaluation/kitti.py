"""The scores of KITTI, which has no complete shapes to compare with."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from sumi_refiner.data.kitti import car_and_frame
from sumi_refiner.data.splits import Label
from sumi_refiner.io import read_points
from sumi_refiner.metrics import chamfer_l2
from sumi_refiner.ops import nearest

_CAR_SYNSET = "02958343"
_CARS_AT_ONCE = 64


def fidelity(prediction: Tensor, scan: Tensor) -> Tensor:
    """Return the (B,) mean squared distance from a (B, M, 3) scan to its (B, N, 3) prediction."""
    return nearest(scan, prediction)[0].square().mean(1)


def minimal_matching_distance(prediction: Tensor, cars: Tensor) -> Tensor:
    """Return the least CD-L2 between a (1, N, 3) prediction and any of (K, M, 3) `cars`."""
    prediction = prediction.to(cars.device)
    scores = [chamfer_l2(prediction.expand(len(some), -1, -1), some) for some in cars.split(_CARS_AT_ONCE)]
    return torch.cat(scores).min()


def read_cars(pcn: str | os.PathLike[str]) -> Tensor:
    """Return the (K, M, 3) complete cars of every split of PCN, on the GPU if there is one."""
    pattern = f"*/complete/{_CAR_SYNSET}/[!.]*.pcd"
    files = sorted(Path(pcn).glob(pattern))
    if not files:
        raise ValueError(f"{pcn} is not the folder of PCN: it has no SPLIT/complete/{_CAR_SYNSET}/ID.pcd")
    cars = np.empty((len(files), *read_points(files[0]).shape), np.float32)
    for row, file in enumerate(tqdm(files, "reading cars", leave=False, unit="file", delay=3, disable=None)):
        points = read_points(file)
        if points.shape != cars.shape[1:] or not np.isfinite(points).all():
            raise ValueError(f"{file} should have {cars.shape[1]:,} finite points, as {files[0]} has")
        cars[row] = points
    return torch.from_numpy(cars).to("cuda" if torch.cuda.is_available() else "cpu")


class Track:
    """The latest prediction, for consistency. KITTI's samples come by car and then by frame."""

    def __init__(self) -> None:
        self._latest: dict[tuple[int, int], Tensor] = {}

    def advance(self, label: Label, prediction: Tensor) -> Tensor | None:
        """Keep a prediction, and return that for the same car one frame earlier, if there was one."""
        car, frame = car_and_frame(label.name)
        previous = self._latest.get((car, frame - 1))
        self._latest = {(car, frame): prediction}
        return previous
