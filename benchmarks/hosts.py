"""What a patch costs on the real hosts, and our network beside SymmCompletion: python -m benchmarks.hosts

Set SUMI_POINTR and SUMI_SYMMCOMPLETION to their checkouts. Every model has its PCN size, random weights and
our operators.
"""

import copy
import sys
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial as bind
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.real_hosts import CHECKOUT_VARIABLES, build_host, find_checkout
from benchmarks.timing import Row, Work, compare, print_table
from sumi_refiner import SUMICompletion, refine
from sumi_refiner.adapters import patch
from sumi_refiner.data.augment import block
from sumi_refiner.data.simulate import simulate_pair

# The most time that a patched host may take, as a multiple of the stock host's.
MOST_TIME = 1.25
REFINE_SHARE = 0.1  # Of AdaPoinTr's time.
MOST_GROWTH = 12  # Of `refine`'s time and memory, at ten times the points.
TRAINING_BATCH = 16


def scans(count: int, device: str) -> list[Tensor]:
    """Depth scans (count, 2048, 3) and their targets (count, 16384, 3)."""
    rng, shapes = np.random.default_rng(0), [block((1, 0.6, 0.7), (0, 0, 0), sides=8)]
    pairs = [simulate_pair(shapes, 0, rng, augment=False) for _ in range(count)]
    return [torch.from_numpy(np.stack(clouds)).to(device) for clouds in zip(*pairs, strict=True)]


def inference(model: nn.Module, device: str) -> Work:
    return bind(torch.no_grad()(model.to(device).eval().__call__), scans(1, device)[0])


def untrained(*models: nn.Module) -> str:
    counts = (f"{sum(map(torch.numel, model.parameters())) / 1e6:.1f} M" for model in models)
    return f"{' against '.join(counts)} parameters, untrained"


def patch_row(name: str, stock: nn.Module, device: str) -> Row:
    patched = patch(copy.deepcopy(stock), variant="local")
    ours, theirs = inference(patched, device), inference(stock, device)
    torch.testing.assert_close(ours(), theirs(), atol=1e-5, rtol=0)
    work = f'{name} patched with variant="local", one cloud'
    row = compare(work, ours, f"stock {name}", theirs, target=1 / MOST_TIME, device=device)
    return replace(
        row, note=f"{row.seconds / row.peer_seconds:.2f}x the stock time; {untrained(patched, stock)}"
    )


def refining(count: int, device: str) -> Work:
    """An untrained host's cloud is no shape, so `refine` gets noisy points of the truth in its place."""
    rng, shapes = np.random.default_rng(0), [block((1, 0.6, 0.7), (0, 0, 0), sides=8)]
    partial, target = simulate_pair(shapes, 0, rng, augment=False, target_points=count)
    noisy = target + 0.005 * rng.standard_normal(target.shape, np.float32)
    return bind(refine, *(torch.from_numpy(cloud)[None].to(device) for cloud in (noisy, partial)))


def refine_rows(name: str, stock: nn.Module, device: str) -> Iterator[Row]:
    works = (
        ("refine, 16,384 points", refining(16384, device), 1 / REFINE_SHARE if name == "AdaPoinTr" else None),
        (f"patch({name}), one cloud", inference(patch(copy.deepcopy(stock)), device), None),
    )
    for work, ours, target in works:
        row = compare(work, ours, f"stock {name}", inference(stock, device), target=target, device=device)
        yield replace(row, note=f"{row.seconds / row.peer_seconds:.2f}x the stock time")


def peak_megabytes(work: Work) -> float:
    """The most that a call on the CPU holds in tensors, plus the most that it holds in numpy's arrays."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        work()
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    in_tensors = max(accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))
    tracemalloc.start()
    work()
    in_arrays = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return (in_tensors + in_arrays) / 1e6


def growth_rows(counts: Sequence[int] = (16384,)) -> Iterator[Row]:
    """`refine` at ten times each of `counts`."""
    for count in counts:
        large, small = refining(10 * count, "cpu"), refining(count, "cpu")
        work, peer = (f"refine, {each:,} points" for each in (10 * count, count))
        row = compare(work, large, peer, small, target=1 / MOST_GROWTH, rounds=3)
        most, less = peak_megabytes(large), peak_megabytes(small)
        memory = f"{most / less:.1f}x the memory, {most:.0f} MB against {less:.0f} MB"
        yield replace(row, note=f"{row.seconds / row.peer_seconds:.1f}x the time and {memory}")


def network_row(stock: nn.Module, device: str) -> Row:
    model = SUMICompletion()
    ours, theirs = inference(model, device), inference(stock, device)
    row = compare(
        "SUMICompletion(), one cloud", ours, "stock SymmCompletion", theirs, target=2, device=device
    )
    return replace(row, note=untrained(model, stock))


def training_step(model: nn.Module, loss: Callable[..., Tensor], device: str, batch: int) -> Work:
    partial, target = scans(batch, device)
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), 1e-4)

    def step() -> None:
        loss(model(partial), target).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def peak_gigabytes(step: Work) -> float:
    """The most GPU memory that a step takes beyond the weights, optimiser state and data."""
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - held) / 1e9


def training_row(stock: nn.Module, device: str, batch: int = TRAINING_BATCH) -> Row:
    ours = training_step(SUMICompletion(), SUMICompletion.loss, device, batch)
    theirs = training_step(stock, lambda clouds, target: stock.get_loss(clouds, target)[0], device, batch)
    work = f"SUMICompletion(), training step of {batch}"
    row = compare(work, ours, "stock SymmCompletion", theirs, target=2, device=device)
    return replace(
        row, note=f"peak memory {peak_gigabytes(ours):.1f} GB against {peak_gigabytes(theirs):.1f} GB"
    )


def rows(device: str = "cpu") -> Iterator[Row]:
    if device == "cpu":
        yield from growth_rows()
    for name, variable in CHECKOUT_VARIABLES.items():
        if find_checkout(name) is None:
            print(f"{name} is left out: set {variable} to its checkout.", file=sys.stderr)
            continue
        torch.manual_seed(0)
        stock = build_host(name)
        yield from refine_rows(name, stock, device)
        yield patch_row(name, stock, device)
        if name == "SymmCompletion":
            yield network_row(stock, device)
            if device == "cuda":
                yield training_row(stock, device)


if __name__ == "__main__":
    print_table(rows())
