"""What a patch gains on a host: python -m benchmarks.host_gain HOST DATA -o FOLDER

Trains the stock host, then gives each arm the same further time, or none. AdaPoinTr is the real one, shrunk
by its config (set SUMI_POINTR). "narrow" is our own small SymmCompletion-like network.
"""

import argparse
from functools import partial as bind
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from tabulate import tabulate
from torch import Tensor, nn

from benchmarks.narrow_symm import NarrowSymmCompletion
from benchmarks.real_hosts import build_host, use_our_search
from benchmarks.study import BATCH, DEVICE, add_common_arguments, remembered, sample_scores, train_for
from benchmarks.timing import measure
from sumi_refiner import metrics
from sumi_refiner.adapters import patch
from sumi_refiner.data import open_data
from sumi_refiner.data.splits import Data
from sumi_refiner.evaluation.comparison import paired_change
from sumi_refiner.training.settings import PRESETS

SCAN_POINTS, DENSE_POINTS = 1024, 4096
# As on PCN, where 2,048 diffused points take 16,384 along.
LOCAL = {"variant": "local", "group_size": 8}
LOCAL_RATE = 5e-3
# At a batch of 8, Muon's step on AdaPoinTr's 1,024-wide layers takes as long as the batch itself.
HOST_BATCHES = {"AdaPoinTr": 32, "narrow": 8}


class Arm(NamedTuple):
    """`options` are for `patch`, or None for the stock host. `host_share` is of the host's first rate."""

    title: str
    options: dict | None
    refiner_rate: float = 0
    host_share: float = 0


ARMS = {
    "stock-0.1": Arm("stock, trained on at 0.1 of the rate", None, host_share=0.1),
    "stock-0.03": Arm("stock, trained on at 0.03 of the rate", None, host_share=0.03),
    "universal": Arm("patch(host), no training", {}),
    "universal-tuned": Arm(
        "the same, fine-tuned, host frozen", {"freeze_host": True}, PRESETS["refiner"].learning_rate
    ),
    "local": Arm("local, host frozen", LOCAL | {"freeze_host": True}, LOCAL_RATE),
    "local-one-pass": Arm(
        "local, host frozen, T = 0", LOCAL | {"freeze_host": True, "num_train_timesteps": 0}, LOCAL_RATE
    ),
    "local-joint": Arm("local, trained jointly", LOCAL, LOCAL_RATE, 0.03),
}


class Merged(nn.Module):
    """The control that costs nothing: a host's cloud together with the scan."""

    def __init__(self, host: nn.Module) -> None:
        super().__init__()
        self.host = host

    def forward(self, partial: Tensor) -> Tensor:
        return torch.cat([self.host(partial)[-1], partial], dim=1)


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
    use_our_search()
    return host.to(DEVICE)


def result(model: nn.Module, data: Data, samples: int) -> dict:
    found = {name: sample_scores(model, data.split(name)) for name in ("val", "test")}
    if not hasattr(model, "fine"):
        found["merged"] = sample_scores(Merged(model), data.test)
    return found | {"samples": samples, "parameters": sum(map(torch.numel, model.parameters()))}


def trained(arguments: argparse.Namespace, options: dict | None) -> nn.Module:
    host = new_host(arguments.host)
    host.load_state_dict(safetensors.torch.load_file(arguments.output / "stock.safetensors"))
    return host if options is None else patch(host, **options)


def train_stock(arguments: argparse.Namespace, data: Data) -> dict:
    torch.manual_seed(0)
    host, batch_size = new_host(arguments.host), HOST_BATCHES[arguments.host]
    settings = {"learning_rate": arguments.rate, "precision": arguments.precision}
    samples = train_for(
        60 * arguments.minutes, host, data, arguments.output / "stock", batch_size, **settings
    )
    safetensors.torch.save_file(host.state_dict(), arguments.output / "stock.safetensors")
    return result(host, data, samples)


def train_arm(arguments: argparse.Namespace, data: Data, name: str) -> dict:
    torch.manual_seed(1)
    arm = ARMS[name]
    model, host_rate = trained(arguments, arm.options), arm.host_share * arguments.rate
    if not (arm.refiner_rate or host_rate):
        return result(model, data, 0)
    settings = {"learning_rate": arm.refiner_rate or host_rate, "precision": arguments.precision, "seed": 1}
    if arm.refiner_rate:
        settings["host_rate_share"] = host_rate / arm.refiner_rate
    batch_size = HOST_BATCHES[arguments.host] if host_rate else BATCH
    seconds = 60 * arguments.further_minutes
    return result(
        model, data, train_for(seconds, model, data, arguments.output / name, batch_size, **settings)
    )


@torch.no_grad()
def time_ratio(arguments: argparse.Namespace, data: Data, options: dict, count: int) -> float:
    clouds = torch.from_numpy(np.stack([data.test[row][0] for row in range(count)])).to(DEVICE)
    stock, patched = trained(arguments, None).eval(), trained(arguments, options).eval()
    seconds = measure(lambda: stock(clouds), lambda: patched(clouds), device=DEVICE.type, rounds=21)
    return seconds[1] / seconds[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("host", choices=["AdaPoinTr", "narrow"])
    add_common_arguments(parser)
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=list(ARMS), help="all by default")
    parser.add_argument("--minutes", type=float, default=20, help="for the stock host")
    parser.add_argument("--further-minutes", type=float, default=4, help="for each arm that trains")
    parser.add_argument("--rate", type=float, default=3e-3, help="the stock host's learning rate")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    # Shapes keep their own heading, as in the benchmarks that these hosts were designed for.
    data = open_data(arguments.data, scan_points=SCAN_POINTS, target_points=DENSE_POINTS, turn=False)

    first = remembered(arguments.output / "stock.json", bind(train_stock, arguments, data))
    print(f"stock host: validation {np.mean(first['val']):.2f} after {first['samples']} samples", flush=True)
    rows = [(Arm("stock", None), first)] + [
        (ARMS[name], remembered(arguments.output / f"{name}.json", bind(train_arm, arguments, data, name)))
        for name in arguments.arms
    ]
    stock = min((row for _, row in rows if "merged" in row), key=lambda row: np.mean(row["val"]))
    rows.append(
        (Arm("best stock, merged with the scan", None), stock | {"val": None, "test": stock["merged"]})
    )

    table = [
        [
            arm.title,
            f"{row['parameters']:,}",
            f"{row['samples']:,}",
            *(f"{np.mean(row[split]):.2f}" if row[split] else "" for split in ("val", "test")),
            *(
                str(paired_change(stock[base], row["test"], data.test.labels, data.protocol.by_category))
                for base in ("test", "merged")
            ),
            *(
                "1x" if arm.options is None else f"{time_ratio(arguments, data, arm.options, count):.2f}x"
                for count in (1, BATCH)
            ),
        ]
        for arm, row in rows
    ]
    headings = ["", "parameters", "samples", "val", "test", "against best stock", "against merged"]
    print(tabulate(table, [*headings, "time, one cloud", f"{BATCH} clouds"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
