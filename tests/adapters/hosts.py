"""The hosts that the battery runs on: small ones of our own, and the real ones where a checkout is named."""

import pytest
import torch
from torch import nn

from benchmarks.narrow_symm import NarrowSymmCompletion
from benchmarks.real_hosts import CHECKOUT_VARIABLES, build_host, find_checkout
from sumi_refiner import ops

SMALL = ["small AdaPoinTr", "small SymmCompletion", "small SymmCompletion with input"]
REAL = ["real AdaPoinTr", "real SymmCompletion"]
_BLOCKS = {"embed_dim": 48, "depth": 1, "num_heads": 2}
# The real hosts, as small as their configs can make them. Both then predict 2,048 points.
SHRUNKEN = {
    "AdaPoinTr": {
        "num_query": 64,
        "num_points": 2048,
        "center_num": [64, 32],
        "global_feature_dim": 64,
        "encoder_config": _BLOCKS | {"block_style_list": ["attn-graph"]},
        "decoder_config": _BLOCKS
        | {"self_attn_block_style_list": ["attn-graph"], "cross_attn_block_style_list": ["attn-graph"]},
    },
    "SymmCompletion": {"up_factors": "1, 2"},
}


class ChamferDistanceL1(nn.Module):
    """Has the name of the hosts' loss, and its flaw: the root of a zero distance has no finite gradient."""

    def forward(self, a, b):
        squared = (a[:, :, None] - b[:, None]).square().sum(-1)
        return (squared.amin(2).sqrt().mean() + squared.amin(1).sqrt().mean()) / 2


class SmallTransformer(nn.Module):
    def __init__(self, queries, width):
        super().__init__()
        self.queries = queries
        self.encode, self.mem_link = nn.Linear(3, 2 * width), nn.Linear(2 * width, width)
        self.seeds, self.embed = nn.Linear(width, 3 * (queries // 2)), nn.Linear(3, width)
        self.never_used = nn.Linear(1, 1)

    def forward(self, xyz):
        picked = ops.gather_rows(xyz, ops.farthest_points(xyz, self.queries // 2))
        memory = self.mem_link(self.encode(picked).relu())
        coarse = torch.cat([self.seeds(memory.amax(1)).unflatten(1, (-1, 3)), picked], 1)
        if self.training:
            coarse = torch.cat([coarse, picked[:, :4] + 0.01 * torch.randn_like(picked[:, :4])], 1)
        queries = self.embed(coarse) + memory.mean(1, keepdim=True)
        return queries, coarse, 4 if self.training else 0


class SmallAdaPoinTr(nn.Module):
    """AdaPoinTr's contracts: denoising queries and a 4-tuple in training, BatchNorm, and two losses."""

    def __init__(self):
        super().__init__()
        self.num_query, self.factor, self.trans_dim = 16, 8, 12
        self.base_model = SmallTransformer(self.num_query, self.trans_dim)
        self.norm = nn.BatchNorm1d(self.trans_dim)
        self.decode_head = nn.Linear(self.trans_dim, 3 * self.factor)
        self.loss_func = ChamferDistanceL1()

    def forward(self, xyz):
        queries, coarse, noisy = self.base_model(xyz)
        patches = coarse[:, :, None] + 0.1 * self.decode_head(self.norm(queries.mT).mT).unflatten(2, (-1, 3))
        if not self.training:
            return coarse, patches.flatten(1, 2)
        clean, denoised = patches[:, :-noisy].flatten(1, 2), patches[:, -noisy:].flatten(1, 2)
        return coarse[:, :-noisy], coarse[:, -noisy:], denoised, clean

    def get_loss(self, ret, gt, epoch=1):
        coarse, noisy, denoised, fine = ret
        assert fine.shape == gt.shape
        nearby = ops.gather_rows(gt, ops.knn_indices(noisy, gt, self.factor)).flatten(1, 2)
        return 0.5 * self.loss_func(denoised, nearby), self.loss_func(coarse, gt) + self.loss_func(fine, gt)


class SmallSymmCompletion(NarrowSymmCompletion):
    """With the real host's two traps: its loss, and the result that it keeps on itself."""

    def __init__(self, include_input=False):
        super().__init__(width=8, keypoints=16, up_factors=(2, 2), include_input=include_input)
        self.loss_func = ChamferDistanceL1()

    def forward(self, point_cloud):
        clouds = super().forward(point_cloud)
        self.pred_dense_point = clouds[-1]
        return clouds


def checkout_or_skip(name):
    return find_checkout(name) or pytest.skip(f"set {CHECKOUT_VARIABLES[name]} to a checkout of {name}")


def new_host(kind):
    """The same stock model on every call, in eval mode."""
    torch.manual_seed(0)
    size, name, *with_input = kind.split()
    if size == "real":
        return build_host(name, checkout_or_skip(name), **SHRUNKEN[name]).eval()
    return (SmallAdaPoinTr() if name == "AdaPoinTr" else SmallSymmCompletion(bool(with_input))).eval()


def new_batch(kind, seed=0):
    """Points of ellipsoids, and as the input a quarter or half of those very points, as on ShapeNet."""
    clouds, points, seen = (2, 128, 64) if kind in SMALL else (1, 2048, 512)
    generator = torch.Generator().manual_seed(seed)
    target = nn.functional.normalize(torch.randn(clouds, points, 3, generator=generator), dim=2)
    target = target * (0.2 + 0.3 * torch.rand(clouds, 1, 3, generator=generator))
    return ops.gather_rows(target, target[..., 0].topk(seen).indices), target


def training_loss(model, ret, target):
    """What the host's runner back-propagates."""
    if hasattr(model, "num_query"):
        denoising, reconstruction = model.get_loss(ret, target, 3)
        return denoising + reconstruction
    total, _, _, _, _ = model.get_loss(ret, target)
    return total


def replicate(module):
    """What `torch.nn.parallel.replicate`, which needs GPUs, makes: weights become plain attributes."""
    replica = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        replica._modules[name] = None if child is None else replicate(child)
    for name, weight in module._parameters.items():
        setattr(replica, name, None if weight is None else weight.clone())
    return replica
