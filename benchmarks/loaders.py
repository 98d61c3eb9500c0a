"""Our loaders beside the hosts' own, after checking that both give the same samples, crops and scores.

    SUMI_POINTR=... SUMI_SYMMCOMPLETION=... python -m benchmarks.loaders

The comparison needs open3d, transforms3d and easydict, which the hosts import.
"""

import contextlib
import functools
import importlib
import importlib.util
import io
import itertools
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from benchmarks.real_hosts import find_checkout, import_models
from benchmarks.small_sets import write_kitti, write_mvp, write_pcn, write_projected, write_shapenet
from benchmarks.timing import Row, compare, measure, print_table
from sumi_refiner.data import open_data
from sumi_refiner.data.splits import Split
from sumi_refiner.training import evaluate, evaluate_predictions

Sample = tuple[str, Tensor, Tensor]


def host_code(checkout: Path) -> SimpleNamespace:
    """Import a host's loaders, crop and metrics, with our operators in place of its CUDA extensions."""
    import_models(checkout)
    if "cv2" not in sys.modules and importlib.util.find_spec("cv2") is None:
        sys.modules["cv2"] = ModuleType("cv2")  # SymmCompletion imports it for its pictures.
    with (
        mock.patch.object(sys, "path", [str(checkout), *sys.path]),
        mock.patch.object(sys, "dont_write_bytecode", True),
    ):
        names = {"datasets": "datasets", "misc": "utils.misc", "metrics": "utils.metrics"}
        names |= {"kitti": "KITTI_metric"} if (checkout / "KITTI_metric.py").is_file() else {}
        return SimpleNamespace(**{short: importlib.import_module(name) for short, name in names.items()})


def quietly(dataset: Callable[[Any], Any], **config: Any) -> Any:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return dataset(SimpleNamespace(**config))


def host_pcn(host: SimpleNamespace, root: Path, subset: str, cars: bool = False) -> Any:
    return quietly(
        host.datasets.PCNDataset.PCN,
        PARTIAL_POINTS_PATH=f"{root}/%s/partial/%s/%s/%02d.pcd",
        COMPLETE_POINTS_PATH=f"{root}/%s/complete/%s/%s.pcd",
        CATEGORY_FILE_PATH=root / "PCN.json",
        N_POINTS=16384,
        CARS=cars,
        subset=subset,
    )


def host_shapenet(host: SimpleNamespace, lists: Path, subset: str) -> Any:
    dataset = host.datasets.ShapeNet55Dataset.ShapeNet
    return quietly(
        dataset, DATA_PATH=lists, PC_PATH=lists.parent / "shapenet_pc", N_POINTS=8192, subset=subset
    )


def host_crop(host: SimpleNamespace, cloud: Tensor, removed: Any, viewpoint: Tensor | None = None) -> Tensor:
    """The hosts crop in their runners, on the GPU."""
    with mock.patch.object(Tensor, "cuda", lambda tensor: tensor):
        return host.misc.seprate_point_cloud(cloud[None], 8192, removed, fixed_points=viewpoint)[0]


def some_model(partial: Tensor) -> Tensor:
    """Mirror and stretch a scan, and append it, padding and all, as PoinTr does."""
    return torch.cat([partial * torch.tensor([-1.02, 1.01, 0.99]), partial], dim=1)


def agreement(host: SimpleNamespace, ours: Split, theirs: list[Sample]) -> str:
    """Check that the samples are equal, row order aside, and return how far the mean scores are apart."""
    assert len(ours) == len(theirs)
    by_category = defaultdict(list)
    for row, (category, partial, target) in enumerate(theirs):
        our_partial, our_target = ours[row]
        np.testing.assert_array_equal(our_target, target)
        np.testing.assert_array_equal(np.unique(our_partial, axis=0), np.unique(partial, axis=0))
        scores = host.metrics.Metrics.get(some_model(partial[None]), target[None])
        by_category[category].append([float(score) for score in scores[:3]])
    expected = np.mean([np.mean(scores, axis=0) for scores in by_category.values()], axis=0)
    means = evaluate(some_model, ours).mean_of_categories
    found = [means["f_score"], means["cd_l1"], means["cd_l2"] * 1000 / ours.protocol.cd_l2_multiplier]
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    return f"{len(ours)} test samples equal, scores within {np.abs(found / expected - 1).max():.0e}"


def in_turn(load: Callable[[int], object], count: int) -> Callable[[], object]:
    rows = itertools.cycle(range(count))
    return lambda: load(next(rows))


def training_samples(split: Split) -> Callable[[], object]:
    seeds = itertools.count()  # The trainer makes a generator for every sample, so that is timed too.
    return in_turn(lambda row: split.sample(row, np.random.default_rng([0, 1, next(seeds)])), len(split))


def pcn_row(host: SimpleNamespace, folder: Path, encoding: str) -> Row:
    root = write_pcn(folder / encoding, encoding=encoding)
    samples = [(synset, *pair) for synset, _, pair in host_pcn(host, root, "test")]
    data, theirs = open_data(root), host_pcn(host, root, "train")
    return compare(
        f"load a PCN training sample, {encoding} PCD",
        training_samples(data.train),
        "PoinTr's loader, on Open3D",
        in_turn(theirs.__getitem__, len(theirs)),
        target=2,
        note=agreement(host, data.test, samples),
    )


def projected_row(host: SimpleNamespace, folder: Path) -> Row:
    lists = write_projected(folder / "projected")
    test, train = (
        quietly(
            host.datasets.Projected_ShapeNet.Projected_ShapeNet,
            DATA_PATH=lists,
            PARTIAL_POINTS_PATH=f"{lists.parent}/projected_partial_noise/%s/%s/models/%d.pcd",
            COMPLETE_POINTS_ROOT=lists.parent,
            N_POINTS=8192,
            N_RENDERINGS=16,
            CARS=False,
            subset=subset,
        )
        for subset in ("test", "train")
    )
    data = open_data(lists)
    return compare(
        "load a Projected-ShapeNet training sample",
        training_samples(data.train),
        "PoinTr's loader, on Open3D",
        in_turn(train.__getitem__, len(train)),
        note=agreement(host, data.test, [(synset, *pair) for synset, _, pair in test]),
    )


def kitti_row(host: SimpleNamespace, folder: Path) -> Row:
    root, pcn, saved = (
        write_kitti(folder / "kitti"),
        write_pcn(folder / "cars", categories=3, shapes=2),
        folder / "saved",
    )
    shutil.rmtree(pcn / "train")  # PoinTr mirrors these cars at random, so its MMD would not repeat.
    theirs = quietly(
        host.datasets.KITTIDataset.KITTI,
        CLOUD_PATH=f"{root}/cars/%s.pcd",
        BBOX_PATH=f"{root}/bboxes/%s.txt",
        CATEGORY_FILE_PATH=root / "KITTI.json",
        N_POINTS=16384,
        subset="test",
    )
    ours = open_data(root).test
    scans = {label.name: scan for label, (scan, _) in zip(ours.labels, ours, strict=True)}
    assert len(scans) == len(theirs)
    for number, (_, name, partial) in enumerate(theirs):
        np.testing.assert_allclose(np.sort(scans[name], axis=0), np.sort(partial, axis=0), atol=1e-5)
        (sample := saved / f"{name}_{number:03d}").mkdir(parents=True)  # As PoinTr's runner saves them.
        np.save(sample / "input.npy", partial)
        np.save(sample / "pred.npy", partial * torch.tensor([-1.02, 1.01, 0.99]))

    script = host.kitti
    script.Data_path, script.Samples, script.tqdm = (
        str(saved),
        [entry.name for entry in saved.iterdir()],
        iter,
    )
    script.ShapeNetCars_dataset = host_pcn(host, pcn, "val", cars=True) + host_pcn(
        host, pcn, "test", cars=True
    )
    with (
        contextlib.redirect_stdout(io.StringIO()) as printed,
        mock.patch.object(Tensor, "cuda", lambda tensor: tensor),
    ):
        for report in (script.get_Fidelity, script.get_MMD, script.get_Consistency):
            report()
    expected = {name.lower(): float(text) for name, text in re.findall(r"(\w+) is (\S+)", printed.getvalue())}
    found = evaluate_predictions(saved, ours, cars=pcn).overall
    np.testing.assert_allclose([found[name] / 1000 for name in expected], list(expected.values()), atol=1e-6)
    return compare(
        "load a KITTI scan",
        in_turn(ours.__getitem__, len(ours)),
        "PoinTr's loader, on Open3D",
        in_turn(theirs.__getitem__, len(theirs)),
        note=f"{len(ours)} scans within 1e-5; {', '.join(expected)} within 1e-6, PoinTr's last decimal",
    )


def shapenet_row(host: SimpleNamespace, folder: Path) -> Row:
    lists = write_shapenet(folder / "shapenet") / "ShapeNet-55"
    corners = [torch.tensor(corner) for corner in itertools.product((1.0, -1.0), repeat=3)]
    samples = [
        (synset, host.misc.fps(host_crop(host, cloud, removed, corner), 2048)[0], cloud)
        for synset, _, cloud in host_shapenet(host, lists, "test")
        for removed in (2048, 4096, 6144)
        for corner in corners
    ]
    data, theirs = open_data(lists), host_shapenet(host, lists, "train")
    return compare(
        "load and crop a ShapeNet-55 training sample",
        training_samples(data.train),
        "SymmCompletion's loader and crop, on our sampling",
        in_turn(lambda row: host_crop(host, theirs[row][2], [2048, 6144]), len(theirs)),
        target=2,
        note=agreement(host, data.test, samples),
    )


def mvp_row(host: SimpleNamespace, folder: Path) -> Row:
    root = write_mvp(folder / "mvp")
    theirs = quietly(
        host.datasets.MVPDataset.MVP,
        PARTIAL_POINTS_PATH=f"{root}/mvp_%s_input.h5",
        COMPLETE_POINTS_PATH=f"{root}/mvp_%s_gt_%dpts.h5",
        N_POINTS=4096,
        AUG=False,
        subset="test",
    )
    data = open_data(root, target_points=4096)
    note = agreement(host, data.test, [(synset, *pair) for synset, _, pair in theirs])
    return Row("read an MVP sample from disk", *measure(training_samples(data.train)), note=note)


def simulation_rows(folder: Path) -> Iterator[Row]:
    import trimesh

    (folder / "meshes").mkdir()
    meshes = {
        "ring": trimesh.creation.torus(1, 0.3, 50, 40),
        "capsule": trimesh.creation.capsule(2, 0.5, [32, 32]),
        "ball": trimesh.creation.uv_sphere(count=[32, 32]),
        "pipe": trimesh.creation.annulus(0.3, 0.5, 2, sections=500),
    }
    for name, mesh in meshes.items():
        mesh.export(folder / "meshes" / f"{name}.ply")
    faces = max(len(mesh.faces) for mesh in meshes.values())
    for augment in (False, True):
        split = open_data(folder / "meshes", augment=augment).train
        load = training_samples(split)
        for _ in range(50):  # Each kind of augmentation loads its kernels when it first happens.
            load()
        (seconds,) = measure(load, seconds=1.5)
        kind = "an augmented" if augment else "a clean"
        note = f"{1 / seconds:,.0f} a second on one core; the aim is 300"
        yield Row(f"simulate {kind} scan and 16,384 target points, up to {faces:,} faces", seconds, note=note)


def rows() -> Iterator[Row]:
    comparisons: dict[str, list[Callable[[SimpleNamespace, Path], Row]]] = {
        "AdaPoinTr": [
            *(functools.partial(pcn_row, encoding=encoding) for encoding in ("ascii", "binary")),
            projected_row,
            kitti_row,
        ],
        "SymmCompletion": [shapenet_row, mvp_row],
    }
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # As in a loader worker.
    try:
        with tempfile.TemporaryDirectory() as folder:
            for name, makers in comparisons.items():
                checkout = find_checkout(name)
                if checkout is None or importlib.util.find_spec("open3d") is None:
                    print(
                        f"{name}'s loaders are left out: they need its checkout and open3d.", file=sys.stderr
                    )
                    continue
                host = host_code(checkout)
                yield from (make(host, Path(folder)) for make in makers)
            yield from simulation_rows(Path(folder))
    finally:
        torch.set_num_threads(threads)


if __name__ == "__main__":
    print_table(rows())
