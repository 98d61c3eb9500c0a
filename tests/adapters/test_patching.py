"""One battery over every host."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from benchmarks.real_hosts import build_host
from sumi_refiner import SUMIRefiner, metrics
from sumi_refiner.adapters import patch, unpatch
from sumi_refiner.adapters.patching import default_group_size
from tests.adapters.hosts import REAL, SMALL, checkout_or_skip, new_batch, new_host, replicate, training_loss

QUICK = {"width": 16, "num_inference_steps": 2}
LOCAL = QUICK | {"variant": "local"}
both_variants = pytest.mark.parametrize("variant", ["local", "paper"])


@pytest.fixture(params=SMALL + REAL)
def kind(request):
    return request.param


def with_active_refiner(kind, **options):
    """A patched host whose refiner moves points, as a trained one does."""
    model = patch(new_host(kind), **LOCAL | options)
    with torch.no_grad():
        for weight in model.fine.parameters():
            weight += 0.05 * torch.randn_like(weight)
    return model


@torch.no_grad()
def dense(model, partial):
    return model.eval()(partial)[-1]


def refiner_calls(model):
    calls = []
    model.fine.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    return calls


@both_variants
@torch.no_grad()
def test_a_fresh_patch_changes_nothing(kind, variant):
    model, (partial, _) = new_host(kind), new_batch(kind)
    stock, names = model(partial), list(model.state_dict())

    assert patch(model, variant=variant, **QUICK) is model
    assert isinstance(model.fine, SUMIRefiner) and model.fine.variant == variant
    patched = model(partial)
    assert type(patched) is type(stock)
    assert_close(patched, stock, atol=1e-5, rtol=0)
    assert [name for name in model.state_dict() if not name.startswith("fine.")] == names


@torch.no_grad()
def test_a_fresh_patch_has_the_stock_training_result_and_loss(kind):
    partial, target = new_batch(kind)
    results = []
    for model in (new_host(kind), patch(new_host(kind), **LOCAL)):
        torch.manual_seed(1)
        ret = model.train()(partial)
        results.append((ret, model.get_loss(ret, target)))
    assert_close(*results)


@torch.no_grad()
def test_only_the_predicted_dense_points_move(kind):
    partial, _ = new_batch(kind)
    stock, patched = new_host(kind)(partial), with_active_refiner(kind)(partial)

    assert_close(patched[:-1], stock[:-1])
    moved = (patched[-1] != stock[-1]).any(2).all(0)
    appended = partial.shape[1] if "input" in kind else 0
    assert moved.tolist() == [True] * (len(moved) - appended) + [False] * appended


@torch.no_grad()
def test_the_refiner_gets_the_hosts_features_and_no_padding(kind):
    model, (partial, _) = patch(new_host(kind), **LOCAL).train(), new_batch(kind)
    partial[:, ::4] = 0
    calls, seen = refiner_calls(model), []
    if "AdaPoinTr" in kind:
        model.base_model.mem_link.register_forward_hook(lambda _, __, memory: seen.append(memory))
        model.base_model.register_forward_hook(lambda _, __, out: seen.append(out[0][:, : -out[2]]))
    else:
        model.sgformer_1.register_forward_pre_hook(lambda _, given: seen.extend([given[2].mT, given[1].mT]))
    ret = model(partial)

    ((positional, named),) = calls
    assert_close(list(positional), [ret[0], *seen])
    assert named["partial"].any(2).all()
    assert_close(named["partial"][:, 1::4], partial[:, 1::4])


@both_variants
def test_host_and_refiner_get_finite_gradients_from_points_on_the_target(kind, variant):
    model, (partial, target) = patch(new_host(kind), variant=variant, **QUICK).train(), new_batch(kind)
    ret = model(partial)
    target[:, :8] = ret[-1][:, :8].detach()
    training_loss(model, ret, target).backward()

    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    learning = {name.startswith("fine.") for name, gradient in gradients.items() if gradient.any()}
    assert learning == {True, False}


@pytest.mark.parametrize("kind", SMALL)
def test_the_stock_loss_does_give_nan_there(kind):
    model, (partial, target) = new_host(kind).train(), new_batch(kind)
    ret = model(partial)
    target[:, :8] = ret[-1][:, :8].detach()
    training_loss(model, ret, target).backward()
    assert any(weight.grad.isnan().any() for weight in model.parameters() if weight.grad is not None)


@torch.no_grad()
def test_the_paper_variant_meets_the_ground_truth_only_in_get_loss(kind):
    model, (partial, target) = with_active_refiner(kind, variant="paper").train(), new_batch(kind)
    calls, refined = refiner_calls(model), []
    model.fine.register_forward_hook(lambda _, __, cloud: refined.append(cloud))
    ret = model(partial)
    assert not calls

    losses = model.get_loss(ret, target)
    assert len(calls) == 1 and calls[0][1]["target"] is target
    last = torch.cat([refined[0], ret[-1][:, refined[0].shape[1] :]], 1)
    levels = [ret[0], last] if "AdaPoinTr" in kind else [ret[0], ret[1], last]
    expected = sum(metrics.chamfer_l1(cloud, target).mean() for cloud in levels)
    assert_close(losses[1 if "AdaPoinTr" in kind else 0], expected)


@both_variants
def test_a_frozen_host_stays_exactly_as_it_is(kind, variant):
    model = patch(new_host(kind).train(), freeze_host=True, variant=variant, **QUICK).train()
    partial, target = new_batch(kind)
    before, calls = copy.deepcopy(model.state_dict()), refiner_calls(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    ret = model(partial)
    training_loss(model, ret, target).backward()
    optimizer.step()

    changed = [name for name, value in model.state_dict().items() if not torch.equal(value, before[name])]
    assert changed and all(name.startswith("fine.") for name in changed)
    assert len(ret) == (4 if "AdaPoinTr" in kind else 3) + (variant == "paper")
    initial = calls[0][1]["initial"]
    assert not initial.requires_grad
    assert_close(initial, dense(new_host(kind), partial)[:, : initial.shape[1]])


@pytest.mark.parametrize("kind", SMALL)
def test_training_the_refiner_alone_beats_the_host(kind):
    model, (partial, target) = patch(new_host(kind), freeze_host=True, **LOCAL), new_batch(kind)
    stock = metrics.chamfer_l1(dense(model, partial), target).mean()
    optimizer = torch.optim.AdamW(model.fine.parameters(), 5e-3)
    for _ in range(15):
        optimizer.zero_grad()
        training_loss(model, model.train()(partial), target).backward()
        optimizer.step()
    assert metrics.chamfer_l1(dense(model, partial), target).mean() < 0.95 * stock


def test_thawing_restores_what_was_trainable():
    model = new_host(SMALL[0]).train()
    model.decode_head.requires_grad_(False)
    trainable = [weight.requires_grad for weight in model.parameters()]
    patch(model, freeze_host=True, **LOCAL)
    assert model.freeze_host and model.fine.training and not model.norm.training

    model.freeze_host = False
    assert model.norm.training
    assert [weight.requires_grad for weight in model.parameters()][: len(trainable)] == trainable


def test_unpatch_gives_back_the_stock_host(kind):
    stock, model = new_host(kind), with_active_refiner(kind, freeze_host=True)
    partial, _ = new_batch(kind)

    assert unpatch(model) is model
    assert (
        type(model) is type(stock) and repr(model) == repr(stock) and vars(model).keys() == vars(stock).keys()
    )
    assert all(weight.requires_grad for weight in model.parameters())
    assert_close(dense(model, partial), dense(stock, partial))
    assert patch(model, variant="paper", **QUICK).fine.variant == "paper"


def test_a_stock_checkpoint_loads_strictly_resets_the_refiner_and_says_so(kind, caplog):
    stock, model, (partial, _) = new_host(kind), with_active_refiner(kind), new_batch(kind)
    with torch.no_grad():
        next(stock.parameters()).mul_(1.5)
    checkpoint = stock.state_dict()
    model.load_state_dict(checkpoint)

    assert "no refiner weights" in caplog.text
    assert checkpoint.keys() == stock.state_dict().keys()
    assert_close(dense(model, partial), dense(stock, partial), atol=1e-5, rtol=0)


def test_a_stock_checkpoint_loads_through_a_wrapper(caplog):
    checkpoint = nn.DataParallel(new_host(SMALL[0])).state_dict()
    nn.DataParallel(with_active_refiner(SMALL[0])).load_state_dict(checkpoint)
    assert "no refiner weights" in caplog.text


def test_a_patched_checkpoint_and_the_refiner_alone_reload(kind, tmp_path, caplog):
    model, (partial, _) = with_active_refiner(kind), new_batch(kind)
    torch.save(nn.DataParallel(model).state_dict(), tmp_path / "all.pth")
    model.fine.save_pretrained(tmp_path / "refiner")

    whole, alone = patch(new_host(kind), **LOCAL), patch(new_host(kind))
    saved = torch.load(tmp_path / "all.pth", weights_only=True)
    whole.load_state_dict({name.replace("module.", ""): value for name, value in saved.items()})
    alone.fine = SUMIRefiner.from_pretrained(tmp_path / "refiner")
    assert_close([dense(whole, partial), dense(alone, partial)], [dense(model, partial)] * 2)
    assert "no refiner weights" not in caplog.text


def test_any_other_mismatch_is_an_error(kind):
    model, stock = with_active_refiner(kind), new_host(kind).state_dict()
    full = model.state_dict()
    for checkpoint, message in [
        (dict(list(full.items())[:-1]), "Missing key.*fine"),
        (dict(list(stock.items())[1:]), "Missing key"),
        (stock | {"surplus": torch.ones(1)}, "Unexpected key.*surplus"),
        (patch(new_host(kind), variant="local", width=32).state_dict(), "size mismatch for fine"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(checkpoint)


def test_loading_a_part_of_the_host_keeps_a_trained_refiner():
    model = with_active_refiner(SMALL[0])
    before = copy.deepcopy(model.fine.state_dict())
    model.load_state_dict(model.decode_head.state_dict(prefix="decode_head."), strict=False)
    assert_close(model.fine.state_dict(), before)


def test_copies_work_on_their_own_after_a_training_pass(kind):
    model, (partial, _) = with_active_refiner(kind), new_batch(kind)
    model.train()(partial)
    model.freeze_host = True
    expected = dense(model, partial)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for weight in model.parameters():
        nn.init.zeros_(weight)

    for duplicate in copies:
        assert type(duplicate) is type(model) and duplicate.freeze_host
        assert_close(dense(duplicate, partial), expected)


@both_variants
def test_a_replica_uses_its_own_weights_and_trains_the_original(kind, variant):
    model, (partial, target) = with_active_refiner(kind, variant=variant, freeze_host=True), new_batch(kind)
    training_loss(model, replicate(model.train())(partial), target).backward()
    assert any(weight.grad.any() for weight in model.fine.parameters() if weight.grad is not None)

    expected, replica = dense(model, partial), replicate(model)
    for weight in model.parameters():
        nn.init.zeros_(weight)
    assert_close(dense(replica, partial), expected)


def test_threads_do_not_mix_up_their_features(kind):
    model = with_active_refiner(kind)
    partials = [new_batch(kind, seed)[0] for seed in range(2)]
    expected = [dense(model, partial) for partial in partials]

    both_have_features = threading.Barrier(2, timeout=120)

    def wait(*_):
        both_have_features.wait()

    last_stage = model.decode_head if "AdaPoinTr" in kind else model.sgformer_2
    last_stage.register_forward_pre_hook(wait)
    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(lambda partial: dense(model, partial), partials)), expected)


@torch.no_grad()
def test_sampling_options_reach_the_refiner():
    model, (partial, _) = with_active_refiner(SMALL[0]), new_batch(SMALL[0])
    assert not torch.equal(model(partial, num_inference_steps=5)[-1], model(partial)[-1])


def test_the_refiner_takes_the_hosts_dtype():
    model = patch(new_host(SMALL[0]).double(), **LOCAL)
    assert {weight.dtype for weight in model.fine.parameters()} == {torch.float64}
    assert dense(model, new_batch(SMALL[0])[0].double()).dtype == torch.float64


def test_misuse_is_explained_and_leaves_the_model_alone():
    host = new_host(SMALL[0])
    for misuse, message in [
        (lambda: patch(nn.Linear(3, 3), variant="local"), "pass adapter="),
        (lambda: patch(host, adapter=len), "must be a HostAdapter"),
        (lambda: patch(host, group_size=8), 'takes no group_size: add variant="local"'),
        (lambda: patch(patch(new_host(SMALL[0]))), "already patched.*unpatch"),
        (lambda: patch(nn.DataParallel(host)), "before wrapping"),
        (lambda: patch(host, up_factor=2), "host decides up_factor"),
        (lambda: patch(host, variant="local", group_size=3), "group_size"),
        (lambda: unpatch(host), "not patched"),
    ]:
        with pytest.raises(ValueError, match=message):
            misuse()
    assert repr(host) == repr(new_host(SMALL[0]))
    host.fine = nn.Identity()
    with pytest.raises(ValueError, match="would overwrite"):
        patch(host)


@pytest.mark.parametrize(
    ("coarse", "up_factor", "expected"),
    [
        (512, 32, 8),
        (512, 16, 4),
        (1024, 16, 8),
        (1024, 6, 3),
        (1024, 2, 1),
        (16, 8, 1),
        (1024, 9, 3),
        (4096, 2, 2),
    ],
)
def test_default_group_size(coarse, up_factor, expected):
    assert default_group_size(coarse, up_factor) == expected


@pytest.mark.parametrize("name", ["AdaPoinTr", "SymmCompletion"])
def test_every_shipped_config_patches_at_full_size(name):
    import yaml

    checkout, distinct = checkout_or_skip(name), {}
    for path in sorted(checkout.glob(f"cfgs/*/{name}.yaml")):
        config = yaml.safe_load(path.read_text())
        if isinstance(config, dict):  # PoinTr's file for Completion3D is a one-line note
            distinct[repr(config["model"])] = path.parent.name
    assert len(distinct) >= 3

    partial = torch.rand(1, 2048, 3, generator=torch.Generator().manual_seed(0)) - 0.5
    for folder in distinct.values():
        model = build_host(name, checkout, config=folder)
        stock = dense(model, partial)
        patch(model, variant="local")
        assert model.fine.up_factor // model.fine.group_size * {"AdaPoinTr": 512}.get(name, 1024) == 2048
        assert_close(dense(model, partial), stock, atol=1e-5, rtol=0)
