"""ShapeNet-55, ShapeNet-34 and Unseen-21: complete clouds in shapenet_pc/, cropped around a viewpoint."""

import itertools
from pathlib import Path

import numpy as np
import torch

from sumi_refiner.data.files import contents
from sumi_refiner.data.splits import Data, HeldOut, Identity, Label, Pair, Protocol, Split, divide, rows_of
from sumi_refiner.data.synsets import CATEGORIES
from sumi_refiner.io.folders import some
from sumi_refiner.ops import farthest_points

CLOUDS = "shapenet_pc"
# The corners of a cube, not scaled to unit length.
VIEWPOINTS = np.array(list(itertools.product((1, -1), repeat=3)), dtype=np.float32)
# The quarters of a shape that are removed at the simple, moderate and hard level.
DIFFICULTIES = {"S": 1, "M": 2, "H": 3}
_TEST_CROPS = list(itertools.product(DIFFICULTIES, range(len(VIEWPOINTS))))
_TEST_SHAPES = {"ShapeNet-55": 10518, "ShapeNet-34": 3400, "ShapeNet-Unseen21": 2305}


def crop(cloud: np.ndarray, viewpoint: np.ndarray, removed: int, count: int) -> np.ndarray:
    """Drop the `removed` points of an (N, 3) float32 cloud nearest to `viewpoint`, and keep `count`.

    They are kept by farthest point sampling from the nearest point that is left.
    """
    # torch's norm rounds as the hosts' does, and a last bit can decide where the sampling starts.
    distances = torch.linalg.vector_norm(torch.from_numpy(cloud) - torch.from_numpy(viewpoint), dim=1).numpy()
    # A stable argsort, several times faster: the bits of positive floats sort as the floats do.
    order = np.sort(distances.view(np.int32).astype(np.int64) << 32 | np.arange(len(cloud))) & 0xFFFFFFFF
    rest = cloud.take(order[removed:], axis=0)
    return rest.take(farthest_points(torch.from_numpy(rest)[None], count)[0].numpy(), axis=0)


class ShapeNetSplit(Split):
    """A random crop of each shape in training; otherwise eight viewpoints at three difficulties."""

    def __init__(self, protocol: Protocol, name: str, clouds: Path, files: list[str]) -> None:
        labels = []
        for file in files:
            shape, synset = file.removesuffix(".npy"), file.partition("-")[0]
            category = CATEGORIES.get(synset, synset)
            if name == "train":
                labels.append(Label(shape, category, shape))
            else:
                labels += [
                    Label(f"{shape}/{level}{view}", category, shape, level) for level, view in _TEST_CROPS
                ]
        super().__init__(protocol, name, labels)
        self._clouds, self._first = clouds, files[0]
        self._point_count = len(self._read(self._first))

    def _read(self, file: str) -> np.ndarray:
        path = self._clouds / file
        try:
            with path.open("rb") as stream:
                cloud = np.lib.format.read_array(stream, allow_pickle=False).astype(np.float32, copy=False)
        except ValueError as error:
            raise ValueError(f"{path} is not a whole .npy file of numbers ({error})") from error
        if cloud.ndim != 2 or cloud.shape[1] != 3 or len(cloud) < 4 or not np.isfinite(cloud).all():
            raise ValueError(f"{path} should hold (8192, 3) finite numbers; its shape is {cloud.shape}")
        return cloud

    def _load(self, index: int, rng: np.random.Generator) -> Pair:
        cloud = self._read(f"{self.labels[index].shape}.npy")
        if len(cloud) != self._point_count:
            raise ValueError(f"it has {len(cloud):,} points, but {self._first} has {self._point_count:,}")
        cloud = cloud - cloud.mean(axis=0)
        x, y, z = np.square(cloud).T
        radius = np.sqrt((x + y + z).max())
        if radius == 0:
            raise ValueError("all its points coincide")
        cloud /= radius

        quarter = len(cloud) // 4
        if self.name == "train":
            direction = rng.standard_normal(3, dtype=np.float32)
            viewpoint = direction / np.linalg.norm(direction)
            removed = int(rng.integers(quarter, 3 * quarter, endpoint=True))
        else:
            level, view = _TEST_CROPS[index % len(_TEST_CROPS)]
            viewpoint, removed = VIEWPOINTS[view], DIFFICULTIES[level] * quarter
        return crop(cloud, viewpoint, removed, quarter), cloud

    def identities(self) -> dict[str, Identity]:
        return {label.shape: label.shape for label in self.labels}

    def stored_scans(self) -> Split:
        if self.name == "train":
            raise ValueError(
                f"{self.protocol.name} trains on random crops, which no saved prediction belongs to; "
                "train a patched host instead, or save crops and their shapes as partial/ and complete/"
            )
        return self


def is_shapenet(path: Path) -> bool:
    """Say whether `path` is the folder of clouds, the one above it, or a folder of lists beside it."""
    return (
        path.name == CLOUDS
        or (path / CLOUDS).is_dir()
        or (bool(list_files(path)) and (path.parent / CLOUDS).is_dir())
    )


def lists_folder(path: Path) -> Path:
    """Return the folder of lists, beside the clouds, that `path` is or can only mean."""
    root = path if (path / CLOUDS).is_dir() else path.parent
    choices = (
        [path]
        if list_files(path)
        else [entry for entry in sorted(root.glob("ShapeNet*")) if list_files(entry)]
    )
    choices = choices or [entry for entry in sorted(root.glob("Projected*")) if list_files(entry)]
    if not choices:
        raise ValueError(
            f"{root} has ShapeNet's clouds but not the lists that divide them. Found: {contents(root)}. "
            "Expected ShapeNet-55/, ShapeNet-34/ or ShapeNet-Unseen21/, "
            "from data/ShapeNet55-34 of the PoinTr repository"
        )
    if len(choices) > 1:
        raise ValueError(f"{root} holds several benchmarks; name one of: {', '.join(map(str, choices))}")
    return choices[0]


def open_shapenet(lists: Path) -> Data:
    shapes = _TEST_SHAPES.get(lists.name)
    protocol = Protocol(
        lists.name,
        "shapenet",
        "each complete shape centred on its mean and scaled into the unit ball",
        "cd_l2",
        by_category=True,
        test_samples=None if shapes is None else shapes * len(_TEST_CROPS),
    )

    def build(name: str, source: Path, held_out: HeldOut | None) -> Split:
        return ShapeNetSplit(protocol, name, lists.parent / CLOUDS, listed_clouds(name, source, held_out))

    return divide(lists, protocol, list_files(lists), build, share=0.05)


def listed_clouds(split: str, source: Path, held_out: HeldOut | None) -> list[str]:
    """Return the files of the folder of clouds that the list `source` gives to `split`."""
    clouds = source.parent.parent / CLOUDS
    every = [line.removeprefix(f"{CLOUDS}/") for line in source.read_text(encoding="utf-8-sig").split()]
    if missing := set(every) - {entry.name for entry in clouds.iterdir()}:
        raise ValueError(f"{source} lists files that {clouds} lacks: {some(missing)}")
    return [every[row] for row in rows_of(split, every, held_out)]


def list_files(folder: Path) -> dict[str, Path]:
    return {name: folder / f"{name}.txt" for name in ("train", "test") if (folder / f"{name}.txt").is_file()}
