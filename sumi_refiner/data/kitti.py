"""KITTI's cars: real scans in cars/, each with the corners of its box in bboxes/, and no complete shapes."""

import itertools
import json
import re
from pathlib import Path

import numpy as np

from sumi_refiner.data.frames import check_nearby
from sumi_refiner.data.splits import Data, Label, Pair, Protocol, Split, naming, pad_scan
from sumi_refiner.io import read_points
from sumi_refiner.io.folders import some

KITTI = Protocol(
    "KITTI",
    "pcn",
    "each car's box centred, with its length along x and scaled to 1, and y up",
    "fidelity",
    test_samples=2401,
    has_targets=False,
)
SCAN_NAME = re.compile(r"frame_(\d+)_car_(\d+)")
# Points that fill a car's box. A scan can be too small to say where a prediction belongs.
_CAR = np.array(list(itertools.product(np.linspace(-0.5, 0.5, 9), *[np.linspace(-0.2, 0.2, 5)] * 2)))


def is_kitti(path: Path) -> bool:
    return (path / "bboxes").is_dir() and bool(_scans(path))


def car_and_frame(name: str) -> tuple[int, int]:
    match = SCAN_NAME.fullmatch(name)
    assert match is not None
    return int(match[2]), int(match[1])


class KITTISplit(Split):
    """Each scan in the frame of its box, by car and then by time. A sample's target is its scan again."""

    def __init__(self, root: Path, scan_points: int) -> None:
        names = sorted(_indexed(root), key=car_and_frame)
        super().__init__(
            KITTI, "test", [Label(name, "car", f"car_{car_and_frame(name)[0]}") for name in names]
        )
        self._root, self._scan_points = root, scan_points

    def _load(self, index: int, rng: np.random.Generator) -> Pair:
        name = self.labels[index].name
        corners = np.loadtxt(self._root / "bboxes" / f"{name}.txt", ndmin=2)
        if corners.shape != (8, 3) or not (corners[3, :2] != corners[0, :2]).any():
            raise ValueError(f"bboxes/{name}.txt should hold the x, y and z of a box's eight corners")
        x, y, _ = corners[3] - corners[0]
        # The columns are the length, z and the width: a mirror image, as in the benchmark's own code.
        axes = np.array([[x, 0, -y], [y, 0, x], [0, np.hypot(x, y), 0]]) / (x * x + y * y)
        scan = read_points(self._root / "cars" / f"{name}.pcd")
        partial = pad_scan((scan - (corners.min(0) + corners.max(0)) / 2) @ axes, self._scan_points, rng)
        return partial, partial

    def check_prediction(self, prediction: np.ndarray, target: np.ndarray) -> None:
        check_nearby("prediction", prediction, _CAR)

    def sample_name(self, saved: str) -> str:
        return re.sub(r"_\d+/pred$", "", saved)  # PoinTr's runner saves NAME_NUMBER/pred.npy.


def open_kitti(root: Path, scan_points: int) -> Data:
    return Data(root, KITTI, {"test": lambda: KITTISplit(root, scan_points)})


def _scans(root: Path) -> set[str]:
    return {file.stem for file in root.glob("cars/*.pcd") if SCAN_NAME.fullmatch(file.stem)}


def _indexed(root: Path) -> set[str]:
    """Return the scans that KITTI.json lists, or all of them if there is no KITTI.json."""
    index = root / "KITTI.json"
    if not index.is_file():
        return _scans(root)
    with naming(index):
        try:
            listed = {str(name) for category in json.loads(index.read_bytes()) for name in category["test"]}
        except (KeyError, TypeError) as error:
            raise ValueError("expected a list of categories, each with test") from error
    if missing := listed - _scans(root):
        raise ValueError(f"{index} lists scans that {root / 'cars'} lacks: {some(missing)}")
    return listed
