"""Projected-ShapeNet: ShapeNet's clouds as they are stored, with 16 noisy depth scans of each."""

from pathlib import Path

from sumi_refiner.data.shapenet import CLOUDS, list_files, listed_clouds
from sumi_refiner.data.splits import Data, HeldOut, Protocol, Split, divide
from sumi_refiner.data.views import StoredViews, Viewed

SCANS = "projected_partial_noise"
_VIEWS = 16
_TEST_SHAPES = {
    "Projected_ShapeNet-55_noise": 10509,
    "Projected_ShapeNet-34_noise": 3396,
    "Projected_ShapeNet-Unseen21_noise": 2303,
}


def is_projected(lists: Path) -> bool:
    return lists.name.startswith("Projected")


def open_projected(lists: Path, scan_points: int, augment: bool) -> Data:
    """Open the benchmark whose train.txt and test.txt are in `lists`."""
    root = lists.parent
    if not (root / SCANS).is_dir():
        raise ValueError(f"{lists} is Projected-ShapeNet, whose scans belong in {root / SCANS}")
    protocol = Protocol(
        lists.name, "shapenet", "as stored", by_category=True, test_samples=_TEST_SHAPES.get(lists.name)
    )

    def viewed(file: str, views: int) -> Viewed:
        shape = file.removesuffix(".npy").replace("-", "/", 1)
        return Viewed(shape, root / CLOUDS / file, [f"{shape}/models/{view}.pcd" for view in range(views)])

    def build(name: str, source: Path, held_out: HeldOut | None) -> Split:
        shapes = [
            viewed(file, _VIEWS if name == "train" else 1) for file in listed_clouds(name, source, held_out)
        ]
        return StoredViews(protocol, name, root / SCANS, shapes, scan_points, augment)

    return divide(lists, protocol, list_files(lists), build, share=0.05)
