"""The PCN benchmark: SPLIT/complete/SYNSET/ID.pcd and SPLIT/partial/SYNSET/ID/VIEW.pcd."""

import json
from pathlib import Path

from sumi_refiner.data.files import paired_files
from sumi_refiner.data.splits import Data, HeldOut, Protocol, Split, divide, naming, rows_of
from sumi_refiner.data.views import StoredViews, Viewed
from sumi_refiner.io.folders import is_hidden, some, without_suffix

PCN = Protocol("PCN", "pcn", "as stored", by_category=True, test_samples=1200)
SYNSETS = ("02691156", "02933112", "02958343", "03001627", "03636649", "04256520", "04379243", "04530566")


def is_pcn_split(folder: Path) -> bool:
    """Say whether `folder` has scans, and complete shapes filed under PCN's synsets and nothing else."""
    if not ((folder / "complete").is_dir() and (folder / "partial").is_dir()):
        return False
    names = {entry.name for entry in (folder / "complete").iterdir() if not is_hidden(entry.name)}
    return bool(names) and names <= set(SYNSETS)


def _indexed(folder: Path, files: list[str]) -> list[str]:
    """Return the files that PCN.json lists for this split, or all of them if there is no PCN.json."""
    index = folder.parent / "PCN.json"
    if not index.is_file():
        return files
    with naming(index):
        try:
            listed = [
                f"{category['taxonomy_id']}/{shape}.pcd"
                for category in json.loads(index.read_bytes())
                for shape in category[folder.name]
            ]
        except (KeyError, TypeError) as error:
            raise ValueError(
                f"expected a list of categories, each with taxonomy_id and {folder.name}"
            ) from error
    missing = set(listed) - set(files)
    if missing:
        raise ValueError(f"{index} lists shapes that {folder / 'complete'} lacks: {some(missing)}")
    return sorted(listed)


def open_pcn(path: Path, sources: dict[str, Path], scan_points: int, augment: bool) -> Data:
    def build(name: str, source: Path, held_out: HeldOut | None) -> Split:
        scans = paired_files(source)
        every = _indexed(source, list(scans))
        files = [every[row] for row in rows_of(name, every, held_out)]
        shapes = [Viewed(without_suffix(file), source / "complete" / file, scans[file]) for file in files]
        for shape in shapes:
            if name != "train" and shape.label().name != f"{shape.shape}/00":
                raise ValueError(
                    f"{source / 'partial' / shape.shape / '00.pcd'}, the view that is scored, is missing"
                )
        return StoredViews(PCN, name, source / "partial", shapes, scan_points, augment)

    return divide(path, PCN, sources, build, share=0.05)
