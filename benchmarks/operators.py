"""Chamfer distance, kNN and farthest point sampling beside the fastest peers.

Both sides get `torch.get_num_threads()` threads, which OMP_NUM_THREADS sets for all of them, and build their
trees inside the timed call. Results are compared before they are timed. A peer that is not installed leaves
its columns empty.
"""

import functools
import importlib.machinery
import importlib.util
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from benchmarks.timing import Row, compare, measure, print_table
from sumi_refiner import metrics, ops

# (predicted points, target points) and where the prediction lies; all but "near" are far from the target.
SIZES = [(2048, 2048), (2048, 16384), (16384, 16384)]
PLACES = ["near", "blob", "shifted", "noise"]
SAMPLINGS = [(2048, 512), (16384, 2048)]
GPU_BATCH = 32


def rows() -> Iterator[Row]:
    yield from cpu_rows()
    if torch.cuda.is_available():
        yield from gpu_rows()


def cpu_rows() -> Iterator[Row]:
    for size, target_size in SIZES:
        for place in PLACES:
            yield chamfer_row(size, target_size, place, target=2)
    for size in (2048, 16384):
        for k in (2, 9, 16, 32):
            yield knn_row(size, k, target=4 if k == 16 else None)
    for query_size, size in [(2048, 16384), (16384, 2048), (16384, 16384)]:
        yield knn_row(size, 16, query_size)
    for size, count in SAMPLINGS:
        yield sampling_row(size, count, target=2)
    for size in (100_000, 1_000_000):
        yield chamfer_row(size, size, "near", rounds=3)
        yield knn_row(size, 16, rounds=3)
        yield sampling_row(size, 16384, rounds=3)


def surface(count: int, seed: int) -> Tensor:
    """Return (count, 3) points, half on a torus and half on the faces of a box through it."""
    generator = torch.Generator().manual_seed(seed)
    around, across = 2 * math.pi * torch.rand(2, count // 2, generator=generator)
    radius = 0.35 + 0.1 * across.cos()
    torus = torch.stack([radius * around.cos(), radius * around.sin(), 0.1 * across.sin()], 1)
    box = 2 * torch.rand(count - count // 2, 3, generator=generator) - 1
    face = torch.randint(3, (len(box), 1), generator=generator)
    box = box.scatter(1, face, box.gather(1, face).sign()) * torch.tensor([0.15, 0.1, 0.45])
    return torch.cat([torus, box])[torch.randperm(count, generator=generator)]


def cloud_pair(size: int, target_size: int, place: str, batch: int = 1) -> tuple[Tensor, Tensor]:
    """Return a (batch, size, 3) prediction and a (batch, target_size, 3) target."""
    sample = torch.stack([surface(size, 2 * cloud) for cloud in range(batch)])
    target = torch.stack([surface(target_size, 2 * cloud + 1) for cloud in range(batch)])
    noise = torch.randn(sample.shape, generator=torch.Generator().manual_seed(0))
    places = {"near": sample + 0.003 * noise, "blob": 0.02 * noise, "shifted": sample + 1, "noise": noise}
    return places[place], target


def chamfer_row(size: int, target_size: int, place: str, **options: float) -> Row:
    from pykdtree.kdtree import KDTree  # The GPU rows do without it.

    prediction, target = cloud_pair(size, target_size, place)
    one, other = prediction[0].numpy(), target[0].numpy()

    def theirs() -> float:
        return (KDTree(other).query(one)[0].mean() + KDTree(one).query(other)[0].mean()) / 2

    ours = functools.partial(metrics.chamfer_l1, prediction, target)
    torch.testing.assert_close(ours().item(), float(theirs()), rtol=1e-5, atol=0)
    return compare(f"Chamfer {size:,} x {target_size:,}, {place}", ours, "pykdtree", theirs, **options)


def knn_row(size: int, k: int, query_size: int | None = None, **options: float | None) -> Row:
    """Search a cloud for its own points, or for `query_size` others from the same surface."""
    from pykdtree.kdtree import KDTree

    cloud = surface(size, 0)[None]
    queries = cloud if query_size is None else surface(query_size, 1)[None]
    array, query_array = cloud[0].numpy(), queries[0].numpy()

    def theirs() -> tuple:
        return KDTree(array).query(query_array, k)

    ours = functools.partial(ops.knn, queries, cloud, k)
    torch.testing.assert_close(ours()[0][0].numpy(), theirs()[0], rtol=1e-5, atol=0)
    work = f"kNN {k} of {size:,}" + ("" if query_size is None else f", for {query_size:,} other points")
    return compare(work, ours, "pykdtree", theirs, **options)


def sampling_row(size: int, count: int, **options: float) -> Row:
    cloud = surface(size, 0)[None]
    work = f"sampling {size:,} -> {count:,}"
    ours = functools.partial(ops.farthest_points, cloud, count)
    if not importlib.util.find_spec("torch_quickfps"):
        return Row(work, *measure(ours), note="torch-quickfps is not installed")
    from torch_quickfps import sample_idx

    # The peer's speed depends on its tree's height, so it gets the best one for this input.
    usual = size.bit_length() - 9
    heights = range(max(1, usual - 3), usual + 2)
    peers = [functools.partial(sample_idx, cloud, count, h=height, start_idx=0) for height in heights]
    times = measure(*peers, rounds=2, seconds=0.05)
    theirs = peers[times.index(min(times))]
    assert_same_sampling(cloud, ours(), theirs())
    return compare(
        work, ours, "torch-quickfps", theirs, note=f"its best height, {theirs.keywords['h']}", **options
    )


def assert_same_sampling(cloud: Tensor, picks: Tensor, peer_picks: Tensor) -> None:
    """Rounding can swap two picks that are all but tied, so compare how well the picks cover the cloud."""
    radii = [ops.nearest(cloud, ops.gather_rows(cloud, each))[0].amax(1) for each in (picks, peer_picks)]
    torch.testing.assert_close(*radii, rtol=1e-3, atol=0)


def gpu_rows(
    device: str = "cuda", batch: int = GPU_BATCH, sizes: list[tuple[int, int]] = SIZES
) -> Iterator[Row]:
    for size, target_size in sizes:
        for place in ("near", "noise"):
            prediction, target = (cloud.to(device) for cloud in cloud_pair(size, target_size, place, batch))
            work = f"Chamfer {size:,} x {target_size:,}, {place}, forward and backward, batch {batch}"
            yield training_row(work, prediction, target, speedup=5 if size >= 16384 else 2)
    for size, target_size in sizes:
        if size == target_size:
            clouds = cloud_pair(size, 1, "near", batch)[0].to(device)
            for work, function in [
                (f"kNN 16 of {size:,}", functools.partial(ops.knn, clouds, clouds, 16)),
                (
                    f"sampling {size:,} -> {size // 8:,}",
                    functools.partial(ops.farthest_points, clouds, size // 8),
                ),
            ]:
                yield Row(f"{work}, batch {batch}", *measure(function, device=device), device=device)


def training_row(work: str, prediction: Tensor, target: Tensor, speedup: float) -> Row:
    """Time CD-L2 and its gradient beside the faster of the installed peers."""
    device = prediction.device.type
    prediction.requires_grad_()

    def step(loss: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        value = loss(prediction, target)
        torch.autograd.grad(value, prediction)
        return value

    ours = functools.partial(step, lambda one, other: metrics.chamfer_l2(one, other).mean())
    peers = {name: functools.partial(step, loss) for name, loss in chamfer_peers()}
    for theirs in peers.values():
        torch.testing.assert_close(ours(), theirs(), rtol=1e-4, atol=0)
    seconds, *peer_seconds = measure(ours, *peers.values(), device=device)
    if not peers:
        return Row(work, seconds, note="neither PoinTr's kernel nor pytorch3d is installed", device=device)
    best, name = min(zip(peer_seconds, peers, strict=True))
    return Row(work, seconds, name, best, speedup, device=device)


def chamfer_peers() -> Iterator[tuple[str, Callable[[Tensor, Tensor], Tensor]]]:
    if importlib.util.find_spec("pytorch3d"):
        from pytorch3d.loss import chamfer_distance

        yield "pytorch3d", lambda one, other: chamfer_distance(one, other)[0]
    # A built extension is a file; the stand-in of `install_extensions` must not pass for it.
    if importlib.machinery.PathFinder.find_spec("chamfer"):
        yield "PoinTr's kernel", PoinTrChamfer.apply


class PoinTrChamfer(torch.autograd.Function):
    """CD-L2 on the `chamfer` extension that PoinTr builds."""

    @staticmethod
    def forward(context, one: Tensor, other: Tensor) -> Tensor:
        there, back, *indices = importlib.import_module("chamfer").forward(one, other)
        context.save_for_backward(one, other, *indices)
        return there.mean() + back.mean()

    @staticmethod
    def backward(context, gradient: Tensor) -> tuple[Tensor, ...]:
        saved = context.saved_tensors
        weights = [(gradient / each.numel()).expand(each.shape).contiguous() for each in saved[2:]]
        return tuple(importlib.import_module("chamfer").backward(*saved, *weights))


if __name__ == "__main__":
    print_table(rows())
