import itertools

import pytest
import torch
from safetensors.torch import load_file

from sumi_refiner import SUMIRefiner
from sumi_refiner.adapters import patch
from sumi_refiner.data import open_data
from sumi_refiner.metrics import chamfer_l1
from sumi_refiner.training import evaluate, train
from tests.adapters.hosts import new_host, training_loss
from tests.training.runs import Nudge, ragged_data, ragged_gradients, small_model

HOSTS = ["small AdaPoinTr", "small SymmCompletion"]
STEADY = {"batch_size": 2, "warmup_steps": 0, "decay_share": 0, "val_samples": 2, "optimizer": "adamw"}


@pytest.fixture(scope="module")
def data(boxes):
    return open_data(boxes, scan_points=64, target_points=128, augment=False, views=2)


class TwoLevels(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.coarse, self.dense = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)

    def forward(self, partial):
        return self.coarse(partial[:, :8]), "no cloud", self.dense(partial)


def two_levels_loss(model, output, target):
    return (chamfer_l1(output[0], target) + chamfer_l1(output[2], target)).mean()


@pytest.mark.parametrize("kind", [*HOSTS, "no get_loss"])
def test_a_plain_module_follows_the_gradient_of_its_own_loss(data, tmp_path, kind, monkeypatch):
    model, loss = (new_host(kind), training_loss) if kind in HOSTS else (TwoLevels(), two_levels_loss)
    partial, target = (torch.from_numpy(cloud)[None] for cloud in data.val[0])
    monkeypatch.setattr(data.train, "sample", lambda *_: data.val[0])
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    train(data, tmp_path, model=model, **STEADY | {"max_steps": 1, "learning_rate": 0, "clip_norm": 0})
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), model.state_dict())
    weights = [weight for weight in model.parameters() if weight.grad is not None]
    expected = torch.autograd.grad(loss(model, model(partial), target), weights)
    torch.testing.assert_close([weight.grad for weight in weights], list(expected), rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", HOSTS)
@pytest.mark.parametrize("frozen", [True, False])
def test_a_patched_hosts_run_rebuilds_the_model(data, tmp_path, kind, frozen):
    def patched(host, freeze_host=frozen):
        return patch(host, freeze_host=freeze_host, variant="local", width=16)

    settings = STEADY | {"learning_rate": 1e-2, "host_rate_share": 0.01, "weight_decay": 0}
    model = patched(new_host(kind))
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    progress = train(data, tmp_path, model=model, max_steps=1, **settings)
    assert [entry["step"] for entry in progress.history] == [0, 1]
    # AdamW's first step moves each weight by the rate.
    moved = {name: (weight - before[name]).abs().max().item() for name, weight in model.named_parameters()}
    assert max(moved[name] for name in moved if name.startswith("fine.")) == pytest.approx(1e-2, rel=0.01)
    host_move = max(moved[name] for name in moved if not name.startswith("fine."))
    assert host_move == pytest.approx(0 if frozen else 1e-4, rel=0.01)

    host = new_host(kind)
    assert (tmp_path / "host.safetensors").exists() != frozen
    if not frozen:
        host.load_state_dict(load_file(tmp_path / "host.safetensors"))
    rebuilt = patched(host)
    rebuilt.fine = SUMIRefiner.from_pretrained(tmp_path)
    assert evaluate(rebuilt, data.val).overall["cd_l1"] == pytest.approx(progress.best_score, rel=1e-5)

    with pytest.raises(ValueError, match="another freeze_host"):
        train(data, tmp_path, model=patched(new_host(kind), not frozen), resume=True, max_steps=2)
    train(data, tmp_path, model=rebuilt, resume=True, max_steps=2)
    unbroken = patched(new_host(kind))
    train(data, tmp_path / "unbroken", model=unbroken, max_steps=2, **settings)
    torch.testing.assert_close(rebuilt.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_a_wrapped_host_is_saved_under_its_own_names(data, tmp_path):
    host = small_model()
    train(data, tmp_path, model=patch(host), **STEADY | {"max_steps": 1, "val_samples": 1})
    torch.testing.assert_close(load_file(tmp_path / "last" / "host.safetensors"), host.state_dict())
    assert SUMIRefiner.from_pretrained(tmp_path).variant == "universal"


def test_samples_of_different_sizes_count_equally(tmp_path):
    model, losses = Nudge(), []
    for sample in ragged_data().train:
        partial, target, prediction = (torch.from_numpy(cloud)[None] for cloud in sample)
        losses.append(chamfer_l1(model(prediction, partial=partial), target))
    mean = torch.cat(losses).mean()
    mean.backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(ragged_gradients(tmp_path), expected)
    assert evaluate(model, ragged_data()).overall["cd_l1"] == pytest.approx(1000 * mean.item(), rel=1e-5)


def test_a_model_that_does_not_suit_the_data_is_refused(data, tmp_path):
    odd = TwoLevels()
    odd.get_loss = lambda *_: (1, 2, 3, 4)
    for samples, model, message in [
        (ragged_data(), small_model(), "a refiner alone, not a SUMICompletion"),
        (data, SUMIRefiner(), "pass predictions="),
        (data, TwoLevels().requires_grad_(False), "no weight that requires a gradient"),
        (data, odd, "got a tuple of 4"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(samples, tmp_path, model=model, preset="tiny")


def test_a_run_of_a_given_time_stops_then_and_its_rate_falls_with_the_time(tmp_path, monkeypatch):
    rates, step = [], torch.optim.AdamW.step
    monkeypatch.setattr(
        torch.optim.AdamW, "step", lambda it: (rates.append(it.param_groups[0]["lr"]), step(it))
    )
    options = {"model": Nudge(), "resume": True, "clock": itertools.count().__next__}
    settings = STEADY | {"decay_share": 1, "learning_rate": 1e-3}
    progress = train(ragged_data(), tmp_path, max_seconds=4, **options, **settings)
    assert (progress.step, progress.seconds, progress.history[-1]["step"]) == (5, 4, 5)
    assert rates == pytest.approx([1e-3, 1e-3, 7.5e-4, 5e-4, 2.5e-4])  # The first step is not timed.
    assert train(ragged_data(), tmp_path, **options) == progress
