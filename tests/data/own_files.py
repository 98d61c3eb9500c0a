"""Folders of a user's own shapes and pairs."""

import numpy as np
import trimesh

from benchmarks.small_sets import box_points, one_side
from sumi_refiner.io import write_points


def write_boxes(folder, count=6, seed=0):
    """Box meshes named box0, box1, ..., in three formats and in units from millimetres to kilometres."""
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        box = trimesh.creation.box(rng.uniform(0.3, 1, 3))
        box.apply_translation(rng.normal(size=3) * 5).apply_scale(1000.0 ** (number % 3 - 1))
        box.export(folder / f"box{number}.{('stl', 'ply', 'obj')[number % 3]}")
    return folder


def write_pairs(folder, sizes=(700, 1000, 300)):
    """Clouds far from the origin, each with two scans."""
    rng = np.random.default_rng(0)
    (folder / "complete").mkdir(parents=True)
    for number, size in enumerate(sizes):
        cloud = box_points(rng, size).astype(np.float64) * 10 + [5e5, 4e6, 100]
        write_points(folder / "complete" / f"part{number}.npy", cloud)
        (folder / "partial" / f"part{number}").mkdir(parents=True)
        for view in ("left", "right"):
            write_points(
                folder / "partial" / f"part{number}" / f"{view}.ply", one_side(rng, cloud, size // 5)
            )
    return folder


def write_packed(path, families=("a", "a", "b", "b", "c", "c")):
    boxes = [trimesh.creation.box([1, 0.5, 0.1 * (number + 1)]) for number in range(len(families))]
    np.savez(
        path,
        vertices=np.concatenate([box.vertices * 8192 for box in boxes]).astype(np.int16),
        faces=np.concatenate([box.faces for box in boxes]).astype(np.uint16),
        vertex_offsets=np.arange(len(boxes) + 1) * 8,
        face_offsets=np.arange(len(boxes) + 1) * 12,
        name=[f"{path.stem}{number}" for number in range(len(boxes))],
        family=list(families),
    )
    return path
