"""Small data sets of random boxes, in the exact layouts of PCN, ShapeNet-55/34, MVP and KITTI."""

import json
from pathlib import Path

import h5py
import numpy as np

from sumi_refiner.data.pcn import SYNSETS
from sumi_refiner.data.synsets import CATEGORIES


def box_points(rng: np.random.Generator, count: int) -> np.ndarray:
    """(count, 3) float32 points on the faces of a random box, a little off the origin."""
    points = rng.uniform(-1, 1, (count, 3))
    points[np.arange(count), rng.integers(3, size=count)] = rng.choice([-1, 1], count)
    return (points * rng.uniform(0.1, 0.35, 3) + rng.uniform(-0.03, 0.03, 3)).astype(np.float32)


def one_side(rng: np.random.Generator, cloud: np.ndarray, count: int) -> np.ndarray:
    return cloud[np.argsort(cloud @ rng.normal(size=3))[:count]]


def write_pcd(path: Path, points: np.ndarray, encoding: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    header = (
        "# .PCD v0.7 - Point Cloud Data file format\nVERSION 0.7\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\n"
        f"COUNT 1 1 1\nWIDTH {len(points)}\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS {len(points)}\n"
        f"DATA {encoding}\n"
    )
    if encoding == "binary":
        path.write_bytes(header.encode() + points.astype("<f4").tobytes())
    else:
        path.write_text(header + "%.8g %.8g %.8g\n" * len(points) % tuple(points.ravel().tolist()))


def write_pcn(
    root: Path, *, categories: int = 8, shapes: int = 1, points: int = 16384, encoding: str = "binary"
) -> Path:
    """Write `shapes` shapes per category and split, and PCN.json. Scans have 4% to 12% of `points`."""
    rng = np.random.default_rng(0)
    index = []
    for synset in SYNSETS[:categories]:
        ids = {split: [rng.bytes(16).hex() for _ in range(shapes)] for split in ("train", "val", "test")}
        index.append({"taxonomy_id": synset, "taxonomy_name": CATEGORIES[synset], **ids})
        for split, names in ids.items():
            for name in names:
                cloud = box_points(rng, points)
                write_pcd(root / split / "complete" / synset / f"{name}.pcd", cloud, encoding)
                for view in range(8 if split == "train" else 1):
                    scan = one_side(rng, cloud, int(points * rng.uniform(0.04, 0.12)))
                    write_pcd(root / split / "partial" / synset / name / f"{view:02d}.pcd", scan, encoding)
    (root / "PCN.json").write_text(json.dumps(index))
    return root


def write_shapenet(root: Path, *, points: int = 8192) -> Path:
    """Write two airplanes and a chair per split, and a bag that ShapeNet-34 never sees."""
    rng = np.random.default_rng(0)
    (root / "shapenet_pc").mkdir(parents=True)

    def shapes(*synsets: str) -> list[str]:
        files = [f"{synset}-{rng.bytes(8).hex()}-{rng.bytes(2).hex()}.npy" for synset in synsets]
        for file in files:
            np.save(root / "shapenet_pc" / file, box_points(rng, points).astype(np.float64))
        return files

    train, test = (shapes("02691156", "02691156", "03001627") for _ in range(2))
    unseen = shapes("02773838")
    lists = {
        "ShapeNet-55/train": train,
        "ShapeNet-55/test": test + unseen,
        "ShapeNet-34/train": train,
        "ShapeNet-34/test": test,
        "ShapeNet-Unseen21/test": unseen,
    }
    for name, files in lists.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / f"{name}.txt").write_text("\n".join(files) + "\n")
    return root


def write_projected(root: Path, *, points: int = 8192) -> Path:
    """Write two airplanes and a chair per split of Projected-ShapeNet-55. Return its folder of lists."""
    rng = np.random.default_rng(0)
    lists = root / "Projected_ShapeNet-55_noise"
    for folder in (lists, root / "shapenet_pc"):
        folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        shapes = [(synset, rng.bytes(16).hex()) for synset in ("02691156", "02691156", "03001627")]
        lines = [f"shapenet_pc/{synset}-{name}.npy" for synset, name in shapes]
        (lists / f"{split}.txt").write_text("\n".join(lines) + "\n")
        for (synset, name), line in zip(shapes, lines, strict=True):
            cloud = box_points(rng, points)
            np.save(root / line, cloud.astype(np.float64))
            for view in range(16):
                scan = one_side(rng, cloud, int(points * rng.uniform(0.1, 0.2)))
                file = root / "projected_partial_noise" / synset / name / "models" / f"{view}.pcd"
                write_pcd(file, scan + rng.normal(0, 0.004, scan.shape), "binary")
    return lists


def write_kitti(root: Path, *, points: int = 300) -> Path:
    """Write KITTI.json and seven scans of two cars. The second car is not seen in frame 10."""
    rng = np.random.default_rng(0)
    (root / "bboxes").mkdir(parents=True)
    seen = {0: (9, 10, 11), 12: (8, 9, 11, 12)}
    names = [f"frame_{frame}_car_{car}" for car, frames in seen.items() for frame in frames]
    corners = np.array([(x, y, z) for z in (-1, 1) for x, y in ((-1, 1), (-1, -1), (1, -1), (1, 1))])
    for name in names:
        yaw, centre = rng.uniform(-np.pi, np.pi), rng.uniform(-20, 20, 3)
        turn = np.array([[np.cos(yaw), np.sin(yaw), 0], [-np.sin(yaw), np.cos(yaw), 0], [0, 0, 1]])
        surface = box_points(rng, 3 * points)
        scan = one_side(rng, surface / np.abs(surface).max(axis=0), points)
        scan, box = (cloud * [2, 0.8, 0.7] @ turn + centre for cloud in (scan, corners))
        write_pcd(root / "cars" / f"{name}.pcd", scan, "binary")
        np.savetxt(root / "bboxes" / f"{name}.txt", box)
    (root / "KITTI.json").write_text(json.dumps([{"taxonomy_id": "kitti-car", "test": sorted(names)}]))
    return root


def write_mvp(
    root: Path,
    *,
    labels: tuple[int, ...] = (0, 0, 3, 8),
    densities: tuple[int, ...] = (2048, 4096),
    scan_points: int = 2048,
    challenge: bool = False,
) -> Path:
    """Write a shape for each of `labels`, which ascend, with 26 scans each."""
    rng = np.random.default_rng(0)
    root.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        clouds = np.stack([box_points(rng, max(densities)) for _ in labels])
        scans = np.stack([one_side(rng, cloud, scan_points) for cloud in clouds for _ in range(26)])
        classes = np.repeat(labels, 26)
        if challenge:
            with h5py.File(root / f"MVP_{split.title()}_CP.h5", "w") as file:
                file.update(incomplete_pcds=scans, complete_pcds=clouds[:, :2048], labels=classes)
            continue
        with h5py.File(root / f"mvp_{split}_input.h5", "w") as file:
            for prefix, rows in (("", classes < 8), ("novel_", classes >= 8)):
                file.update({f"{prefix}incomplete_pcds": scans[rows], f"{prefix}labels": classes[rows]})
        novel = np.array(labels) >= 8
        for points in densities:
            with h5py.File(root / f"mvp_{split}_gt_{points}pts.h5", "w") as file:
                file.update(complete_pcds=clouds[~novel, :points], novel_complete_pcds=clouds[novel, :points])
    return root
