"""Train small copies of published networks: python -m benchmarks.universal.hosts MESHES -o HOSTS [NAME ...]

All but "narrow" are the code of PoinTr's repository (set SUMI_POINTR) with narrower and fewer layers. Each is
saved twice, early and late in its training, since the two make different mistakes.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from benchmarks.narrow_symm import NarrowSymmCompletion
from benchmarks.real_hosts import build_host, use_our_search
from benchmarks.universal.scans import crop, host_input, one_view, training_shape
from sumi_refiner import metrics
from sumi_refiner.data import open_data
from sumi_refiner.data.splits import Data, Pair, Split
from sumi_refiner.geometry.shape import surface_points
from sumi_refiner.training import train

TARGET_POINTS = 8192
STAGES = ("early", "late")
# The refiner never trains on these.
HELD_OUT = ("TopNet", "narrow")


def narrowed(model: nn.Module, widths: Callable[[int], int]) -> nn.Module:
    """Rebuild each layer with `widths(n)` channels for its n, as most hosts do not make that an option."""
    for name, layer in model.named_children():
        if isinstance(layer, nn.Linear):
            layer = nn.Linear(widths(layer.in_features), widths(layer.out_features), layer.bias is not None)
        elif isinstance(layer, nn.Conv1d | nn.Conv2d | nn.ConvTranspose1d):
            channels = widths(layer.in_channels), widths(layer.out_channels)
            layer = type(layer)(*channels, layer.kernel_size, layer.stride, bias=layer.bias is not None)
        elif isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer = type(layer)(widths(layer.num_features))
        else:
            narrowed(layer, widths)
        setattr(model, name, layer)
    return model


def _quartered(channels: int) -> int:
    """Coordinates that are joined to a feature vector stay, and so do 768 outputs, which are 256 points."""
    return channels if channels == 768 else channels // 128 * 32 + channels % 128


def _only_widest(channels: int) -> int:
    return channels - 768 if channels >= 1024 else 128 if channels == 512 else channels


def _adapointr(queries: int, points: int) -> nn.Module:
    styles = ["attn-graph", "attn"]
    blocks = {"embed_dim": 96, "depth": 2, "num_heads": 3}
    host = build_host(
        "AdaPoinTr",
        num_query=queries,
        num_points=points,
        center_num=[256, 128],
        encoder_config=blocks | {"block_style_list": styles},
        decoder_config=blocks | {"self_attn_block_style_list": styles, "cross_attn_block_style_list": styles},
    )
    return narrowed(host, _only_widest)


def _pointr() -> nn.Module:
    host = build_host("PoinTr", num_pred=7200, num_query=200, trans_dim=96)
    host.base_model.encoder, host.base_model.decoder = (
        host.base_model.encoder[:2],
        host.base_model.decoder[:2],
    )
    narrowed(host.foldingnet, lambda channels: channels // 4 if channels in (128, 256) else channels)
    return narrowed(host, _only_widest)


def _foldingnet() -> nn.Module:
    host = narrowed(build_host("FoldingNet", num_pred=2025), _quartered)
    host.encoder_channel = _quartered(host.encoder_channel)
    return host


def _snowflake() -> nn.Module:
    host = build_host("SnowFlakeNet", dim_feat=256, num_pc=128, num_p0=256, up_factors=[2, 16])
    host.feat_extractor.sa_module_1.npoint, host.feat_extractor.sa_module_2.npoint = 256, 64
    return narrowed(host, lambda channels: channels // 128 * 64 + channels % 128 if channels != 64 else 64)


# How to build each host, and its steps of 16 samples, which take from two to twenty minutes on one core.
HOSTS: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "AdaPoinTr": (lambda: _adapointr(256, 16384), 600),
    "SnowFlakeNet": (_snowflake, 250),
    "PoinTr": (_pointr, 250),
    "PCN": (lambda: narrowed(build_host("PCN", num_pred=4096), _quartered), 400),
    "FoldingNet": (_foldingnet, 400),
    "TopNet": (lambda: narrowed(build_host("TopNet", num_pred=2048, encoder_feature=128), _keep_tree), 500),
    "narrow": (NarrowSymmCompletion, 200),
}


def _keep_tree(channels: int) -> int:
    return {256: 96, 512: 192}.get(channels, channels)


class Host(nn.Module):
    """One of `HOSTS`, with the calls that `train` needs. It returns its coarse and its dense cloud."""

    def __init__(self, name: str) -> None:
        super().__init__()
        with mock.patch.object(Tensor, "cuda", lambda tensor: tensor):  # Some constructors call it.
            self.network = HOSTS[name][0]()
        use_our_search()

    def forward(self, partial: Tensor, **_: Any) -> list[Tensor]:
        clouds = self.network(partial)
        if type(self.network).__name__ == "SnowFlakeNet" and self.training:
            clouds = clouds[:-1]  # It ends with its input.
        return [clouds[0].float(), clouds[-1].float()]

    @staticmethod
    def loss(clouds: Sequence[Tensor], target: Tensor) -> Tensor:
        coarse, dense = clouds
        return (metrics.chamfer_l1(coarse, target[:, ::4]) / 2 + metrics.chamfer_l1(dense, target)).mean()

    def save_pretrained(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_model(self, str(folder / "model.safetensors"))


def load_host(folder: Path, name: str, stage: str) -> Host:
    host = Host(name)
    safetensors.torch.load_model(host, folder / name / stage / "last" / "model.safetensors")
    return host.eval()


class HostSamples(Split):
    """Depth scans and crops of shapes in their own heading, half of them hinted."""

    def __init__(self, source: Any) -> None:
        super().__init__(source.protocol, source.name, source.labels)
        self._shapes = source.shapes

    def _load(self, index: int, rng: np.random.Generator) -> Pair:
        shape = training_shape(self._shapes, index, rng)
        truth = surface_points(shape, TARGET_POINTS, rng)
        scan = crop(truth, rng) if rng.random() < 0.25 else one_view(shape, rng)
        return host_input(scan, truth, rng, hinted=rng.random() < 0.5), truth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("meshes", type=Path)
    parser.add_argument("names", nargs="*", default=list(HOSTS))
    parser.add_argument("-o", "--output", type=Path, required=True)
    arguments = parser.parse_args()
    source = open_data(arguments.meshes, views=1)
    samples = {name: HostSamples(source.split(name)) for name in ("train", "val")}
    data = Data(source.path, source.protocol, {name: lambda name=name: samples[name] for name in samples})
    for name in arguments.names:
        torch.manual_seed(0)
        host = Host(name)
        for seed, (stage, share) in enumerate(zip(STAGES, (0.2, 0.8), strict=True)):
            steps = round(share * HOSTS[name][1])
            train(
                data,
                arguments.output / name / stage,
                preset="scratch",
                model=host,
                resume=True,
                progress=True,
                max_steps=steps,
                batch_size=16,
                learning_rate=4e-3,
                warmup_steps=15,
                decay_share=0.6,
                val_every=steps,
                val_samples=64,
                seed=seed,
            )


if __name__ == "__main__":
    main()
