"""What a patch gains on a host: python -m benchmarks.host_gain HOST DATA -o FOLDER

Trains the stock host, then gives the same further time to the stock host and to patched ones. AdaPoinTr is
the real one, shrunk by its config (set SUMI_POINTR). "narrow" is our own small SymmCompletion-like network.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial as bind
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from benchmarks.narrow_symm import NarrowSymmCompletion
from benchmarks.real_hosts import build_host
from benchmarks.study import BATCH, DEVICE, fit, paired_change, remembered, sample_scores
from benchmarks.timing import measure
from sumi_refiner import metrics, ops
from sumi_refiner.data.layouts import open_data
from sumi_refiner.data.splits import Data
from sumi_refiner.geometry.surface import fill_padding

SCAN_POINTS, DENSE_POINTS = 1024, 4096
# As on PCN, where 2,048 diffused points carry 16,384.
GROUP_SIZE = 8
REFINER_RATE = 5e-3
# At a batch of 8, Muon's step on AdaPoinTr's 1,024-wide layers takes as long as the batch itself.
HOST_BATCHES = {"AdaPoinTr": 32, "narrow": 8}
# Each arm's options for `patch` (None for the stock host), and the host's rate as a share of its first.
ARMS: dict[str, tuple[dict | None, float]] = {
    "stock, trained on at 0.1 of the rate": (None, 0.1),
    "stock, trained on at 0.03 of the rate": (None, 0.03),
    "patched, host frozen": ({"freeze_host": True}, 0),
    "patched, host frozen, T = 0": ({"freeze_host": True, "num_train_timesteps": 0}, 0),
    "patched, trained jointly": ({}, 0.03),
}


def new_host(name: str) -> nn.Module:
    if name == "narrow":
        return NarrowSymmCompletion().to(DEVICE)
    styles = ["attn-graph", "attn", "attn"]
    blocks = {"embed_dim": 96, "depth": 3, "num_heads": 3}
    host = build_host(
        name,
        num_query=128,
        num_points=DENSE_POINTS,
        center_num=[256, 128],
        global_feature_dim=256,
        encoder_config=blocks | {"block_style_list": styles},
        decoder_config=blocks | {"self_attn_block_style_list": styles, "cross_attn_block_style_list": styles},
    )
    # In bf16 the ranking's scores all tie, and other coarse points are chosen than in float32.
    ranking = host.base_model.query_ranking
    ranking.forward = torch.autocast(DEVICE.type, enabled=False)(ranking.forward)
    host.loss_func.forward = lambda cloud, target: metrics.chamfer_l1(cloud, target).mean()
    return host.to(DEVICE)


@contextmanager
def quick_training(model: nn.Module) -> Iterator[Callable[[Tensor, Tensor], Tensor]]:
    """Give the model's loss, with the host compiled and on our kNN, to see more samples in the same time."""
    host_pass = "run_host" if hasattr(model, "fine") else "forward"
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(model, host_pass, torch.compile(getattr(model, host_pass))))
        for name in sys.modules.keys() & {"models.AdaPoinTr", "models.Transformer_utils"}:
            stack.enter_context(mock.patch.object(sys.modules[name], "knn_point", _knn_point))
        yield bind(host_loss, model)


def _knn_point(k: int, points: Tensor, queries: Tensor) -> Tensor:
    return ops.knn_indices(queries, points, k)


def host_loss(model: nn.Module, partial: Tensor, target: Tensor) -> Tensor:
    losses = model.get_loss(model(partial), target)
    return sum(losses) if len(losses) == 2 else losses[0]


def scores(model: nn.Module, data: Data) -> dict[str, list[float]]:
    model.eval()
    found = {}
    for name in ("val", "test"):
        found[name] = sample_scores(lambda partial, _: model(partial)[-1], data.split(name))
    if not hasattr(model, "fine"):
        found["merged"] = sample_scores(
            lambda partial, _: torch.cat([model(partial)[-1], fill_padding(partial)], dim=1), data.test
        )
    return found


def trained(arguments: argparse.Namespace, options: dict | None) -> nn.Module:
    host = new_host(arguments.host)
    host.load_state_dict(safetensors.torch.load_file(arguments.output / "stock.safetensors"))
    if options is None:
        return host
    from sumi_refiner.adapters import patch

    return patch(host, group_size=GROUP_SIZE, **options)


def train_stock(arguments: argparse.Namespace, data: Data) -> dict:
    torch.manual_seed(0)
    host = new_host(arguments.host)
    batch_size = HOST_BATCHES[arguments.host]
    with quick_training(host) as loss:
        samples = fit(loss, [(host, arguments.rate)], data.train, 60 * arguments.minutes, 0, batch_size)
    safetensors.torch.save_file(host.state_dict(), arguments.output / "stock.safetensors")
    return scores(host, data) | {"samples": samples, "parameters": sum(map(torch.numel, host.parameters()))}


def train_arm(arguments: argparse.Namespace, data: Data, options: dict | None, share: float) -> dict:
    torch.manual_seed(1)
    model = trained(arguments, options).train()
    host = nn.ModuleList(child for name, child in model.named_children() if name != "fine")
    rates = [(host, share * arguments.rate)] if share else []
    if options is not None:
        rates.append((model.fine, REFINER_RATE))
    batch_size = HOST_BATCHES[arguments.host] if share else BATCH
    with quick_training(model) as loss:
        samples = fit(loss, rates, data.train, 60 * arguments.further_minutes, 1, batch_size)
    return scores(model, data) | {"samples": samples, "parameters": sum(map(torch.numel, model.parameters()))}


@torch.no_grad()
def time_ratio(arguments: argparse.Namespace, data: Data, options: dict, count: int) -> float:
    clouds = torch.from_numpy(np.stack([data.test[row][0] for row in range(count)])).to(DEVICE)
    stock, patched = trained(arguments, None).eval(), trained(arguments, options).eval()
    seconds = measure(lambda: stock(clouds), lambda: patched(clouds), device=DEVICE.type, rounds=21)
    return seconds[1] / seconds[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("host", choices=["AdaPoinTr", "narrow"])
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="finished runs here are not repeated"
    )
    parser.add_argument("--minutes", type=float, default=20, help="for the stock host")
    parser.add_argument("--further-minutes", type=float, default=4, help="for each arm; 0 stops before them")
    parser.add_argument("--rate", type=float, default=3e-3, help="the stock host's learning rate")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    # Shapes keep their own heading, as in the benchmarks that these hosts were designed for.
    data = open_data(arguments.data, scan_points=SCAN_POINTS, target_points=DENSE_POINTS, turn=False)

    first = remembered(arguments.output / "stock.json", bind(train_stock, arguments, data))
    print(f"stock host: validation {np.mean(first['val']):.2f} after {first['samples']} samples", flush=True)
    if not arguments.further_minutes:
        return
    results = {
        name: remembered(arguments.output / f"{name}.json", bind(train_arm, arguments, data, *arm))
        for name, arm in ARMS.items()
    }
    results = {"stock, before the further training": first} | results
    stock = min((row for row in results.values() if "merged" in row), key=lambda row: np.mean(row["val"]))

    heads = "parameters | samples | val | test | against stock | against merged"
    print(f"| | {heads} | time, one cloud | time, {BATCH} clouds |\n" + "|---" * 9 + "|")
    for name, row in (
        results | {"best stock, merged with the scan": stock | {"test": stock["merged"]}}
    ).items():
        options = ARMS.get(name, (None,))[0]
        cells = [
            f"{row['parameters']:,}",
            f"{row['samples']:,}",
            f"{np.mean(row['val']):.2f}" if name in results else "",
            f"{np.mean(row['test']):.2f}",
            paired_change(row["test"], stock["test"], data.test),
            paired_change(row["test"], stock["merged"], data.test),
            *(
                "1x" if options is None else f"{time_ratio(arguments, data, options, n):.2f}x"
                for n in (1, BATCH)
            ),
        ]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
