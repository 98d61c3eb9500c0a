"""The table of docs/hosts.md: each network trains under a plain `patch(model)`, by its repository's own loss.

SUMI_HOSTS names a folder of unedited clones. The networks have their PCN size and random weights.
"""

import importlib.util
import os
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest
import torch
import yaml
from easydict import EasyDict
from torch.testing import assert_close

from benchmarks.real_hosts import build_host, importing_from
from sumi_refiner.adapters import patch, unpatch
from sumi_refiner.adapters.results import clouds_in
from sumi_refiner.metrics import chamfer_l1
from tests.adapters.hosts import checkout_or_skip
from tests.networks import blurred_box


def settings(path):
    return EasyDict(yaml.safe_load(path.read_text()))


# Each returns the stock model, and what its training loop does with a batch: the result and the loss.
def svdformer(root):
    config = import_module("config_pcn").cfg
    views = import_module("models.model_utils").PCViews(-config.NETWORK.view_distance, 224)

    def step(model, scan, truth):
        result = model(scan, views.get_img(scan)[:, None])
        return result, import_module("utils.loss_utils").get_loss(result, truth)[0]

    return import_module("models.SVDFormer").Model(config), step


def pointattn(root):
    def step(model, scan, truth):
        return None, model(scan.mT.contiguous(), truth)[2]

    return import_module("models.PointAttN").Model(settings(root / "cfgs/PointAttN.yaml")), step


def anchorformer(root):
    def step(model, scan, truth):
        result, penalties = model(scan), model.get_penalty()
        assert all(penalty > 0 and penalty.requires_grad for penalty in penalties)
        return result, sum(model.get_loss(result, truth)) + sum(penalties)

    return build_host("AnchorFormer", root), step


def odgnet(root):
    def step(model, scan, truth):
        result = model(scan)
        return result, model.get_loss(result, truth)[0]

    return build_host("UpTrans", root), step


def with_loss_utils(model, scan, truth):
    result = model(scan)
    return result, import_module("utils.loss_utils").get_loss(result, scan, truth)[0]


def seedformer(root):
    return import_module("model").seedformer_dim128(up_factors=[1, 4, 8]), with_loss_utils


def cra_pcn(root):
    return import_module("models.crapcn").CRAPCN(), with_loss_utils


def snowflakenet(root):
    def step(model, scan, truth):
        result = model(scan)
        return result, import_module("utils.loss_util").Completionloss("cd_l1").get_loss(result, scan, truth)[
            0
        ]

    config = settings(root / "completion/configs/pcn_cd1.yaml").model
    return import_module("models.model_completion").SnowflakeNet(**config), step


def of_pointr(name):
    def step(model, scan, truth):
        result = model(scan)
        return result, sum(model.get_loss(result, truth))

    return lambda root: (build_host(name, root), step)


# The builder, the clone's name, and the folders in it that its scripts import from.
HOSTS = {
    "SVDFormer": (svdformer, "SVDFormer", ["."]),
    "PointAttN": (pointattn, "PointAttN", ["."]),
    "AnchorFormer": (anchorformer, "AnchorFormer", ["."]),
    "ODGNet": (odgnet, "ODGNet", ["."]),
    "SeedFormer": (seedformer, "seedformer", ["codes"]),
    "SnowflakeNet": (snowflakenet, "SnowflakeNet", ["completion", "."]),
    "CRA-PCN": (cra_pcn, "CRA-PCN", ["."]),
    **{f"{name} of PoinTr": (of_pointr(name), None, ["."]) for name in ("PoinTr", "PCN", "SnowFlakeNet")},
}


def scan_and_truth():
    """The scan is a part of the truth, as on ShapeNet. A point on the target can make a gradient NaN."""
    truth = blurred_box(16384)[2][None]
    return truth[:, truth[0].sum(1) > 0][:, :2048], truth


def clone_or_skip(name):
    if name is None:
        return checkout_or_skip("AdaPoinTr")
    if "SUMI_HOSTS" not in os.environ or not (root := Path(os.environ["SUMI_HOSTS"], name)).is_dir():
        pytest.skip(f"set SUMI_HOSTS to a folder that holds a clone named {name}")
    return root.resolve()


@pytest.mark.parametrize("name", HOSTS)
def test_the_host_and_its_refiner_get_gradients_from_the_hosts_own_loss(name, monkeypatch):
    build, clone, folders = HOSTS[name]
    root = clone_or_skip(clone)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda self: self)  # Some constructors call it.
    if name == "SVDFormer" and not importlib.util.find_spec("torchvision"):  # It calls nothing of it.
        for package in map(ModuleType, ("torchvision", "torchvision.models")):
            package.__path__ = []
            monkeypatch.setitem(sys.modules, package.__name__, package)
    scan, truth = scan_and_truth()

    with importing_from(*(root / folder for folder in folders)):
        torch.manual_seed(0)
        model, step = build(root)
        assert patch(model) is model
        refined = []
        model.fine.register_forward_hook(lambda _, __, cloud: refined.append(cloud))
        result, loss = step(model.train(), scan, truth)
        loss.backward()

    assert [cloud.shape for cloud in refined] == [truth.shape]
    assert result is None or any(torch.equal(cloud, refined[0]) for _, cloud in clouds_in(result))
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    assert loss.isfinite() and all(gradient.isfinite().all() for gradient in gradients.values())
    assert {name.startswith("fine.") for name, gradient in gradients.items() if gradient.any()} == {
        True,
        False,
    }


@torch.no_grad()
def test_pointattn_scores_the_refined_cloud_and_takes_a_scan_alone():
    root, (scan, truth) = clone_or_skip("PointAttN"), scan_and_truth()
    with importing_from(root):
        model = patch(import_module("models.PointAttN").Model(EasyDict(dataset="c3d"))).eval()
    result, (coarse, dense) = model(scan.mT, truth, is_training=False), model(scan)
    assert_close([result["out1"], result["out2"], result["cd_p"]], [coarse, dense, chamfer_l1(dense, truth)])
    assert not torch.equal(dense, unpatch(model)(scan.mT, truth, is_training=False)["out2"])
