"""`stage="fine"`, which is the paper's network, and `stage="coarse"`, which is its ablation."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from sumi_refiner import SUMIRefiner
from sumi_refiner.adapters import patch, unpatch
from sumi_refiner.metrics import chamfer_l1
from tests.adapters.hosts import REAL, SMALL, new_batch, new_host, replicate, training_loss
from tests.networks import disturbed

FINE_STAGE = ("sgformer_", "increase_dim.", "reduce_map.", "decode_head.")
both_stages = pytest.mark.parametrize("stage", ["fine", "coarse"])


@pytest.fixture(params=SMALL + REAL)
def kind(request):
    return request.param


def staged(kind, stage, trained=True, **options):
    grouped = {"group_size": 2} if stage == "fine" else {}
    options = {"variant": "paper", "width": 8, "num_inference_steps": 2} | grouped | options
    model = patch(new_host(kind), stage=stage, **options)
    if trained:
        disturbed(model.fine)
    return model


def watched(model):
    """The keyword arguments and the result of each call of the refiner."""
    calls = []
    model.fine.register_forward_hook(lambda _, __, *call: calls.append(call), with_kwargs=True)
    return calls


@torch.no_grad()
def test_the_fine_stage_is_gone_and_the_result_has_the_hosts_form(kind):
    stock, model, (partial, _) = new_host(kind), staged(kind, "fine"), new_batch(kind)
    expected, result = stock(partial), model(partial)

    assert type(result) is type(expected) and len(result) == len(expected)
    assert torch.equal(result[0], expected[0]) and result[-1].shape == expected[-1].shape
    assert torch.equal(result[-1][:, -partial.shape[1] :], partial) == ("input" in kind)
    kept = [name for name in stock.state_dict() if not name.startswith(FINE_STAGE)]
    assert [name for name in model.state_dict() if not name.startswith("fine.")] == kept
    assert model.fine.denoiser.head.weight.shape == (3 * model.fine.up_factor // 2, 16)


@torch.no_grad()
def test_new_dense_points_start_apart_around_their_coarse_point():
    coarse, fine, dense = staged(SMALL[1], "fine", trained=False)(new_batch(SMALL[1])[0])
    pairs = dense.unflatten(1, (-1, 2))
    assert_close([fine, pairs.mean(2)], [coarse.repeat_interleave(2, 1)] * 2)
    assert 1e-3 < pairs.diff(dim=2).norm(dim=3).min() < 0.1


@torch.no_grad()
def test_the_loss_of_the_fine_stage_is_equation_6(kind):
    model, (partial, target) = staged(kind, "fine").train(), new_batch(kind)
    calls, ret = watched(model), model(partial)
    assert not calls
    loss = training_loss(model, ret, target)

    ((given, (dense, state)),) = calls
    assert given["target"] is target
    dense = torch.cat([dense, partial], 1) if "input" in kind else dense
    levels = ret[0], state.layout.frame.leave(state.prediction.points), dense
    assert_close(loss, sum(chamfer_l1(level, target).mean() for level in levels))


@torch.no_grad()
def test_a_new_refiner_of_the_coarse_stage_gives_the_stock_result_and_adds_one_term_to_the_loss(kind):
    stock, model, (partial, target) = new_host(kind), staged(kind, "coarse", trained=False), new_batch(kind)
    assert_close(model(partial), stock(partial))
    losses = []
    for each in (stock, model):
        torch.manual_seed(1)
        ret = each.train()(partial)
        losses.append(training_loss(each, ret, target))
    assert_close(losses[1], losses[0] + chamfer_l1(ret[0], target).mean())


@torch.no_grad()
def test_the_hosts_fine_stage_goes_on_from_the_moved_coarse_points(kind):
    stock, model, (partial, _) = new_host(kind), staged(kind, "coarse"), new_batch(kind)
    calls, before = watched(model), stock(partial)
    result, ((_, moved),) = model(partial), calls
    assert (moved - before[0]).abs().max() > 1e-3

    if "AdaPoinTr" in kind:
        stock.base_model.register_forward_hook(lambda _, __, out: (out[0], moved, out[2]))
    else:
        stock.lstnet.register_forward_hook(lambda _, __, out: (moved.mT.contiguous(), *out[1:]))
    assert_close(result, stock(partial))


@both_stages
@pytest.mark.parametrize("frozen", [False, True])
def test_every_weight_of_the_refiner_learns_and_the_host_unless_it_is_frozen(kind, stage, frozen):
    model, (partial, target) = staged(kind, stage, freeze_host=frozen).train(), new_batch(kind)
    losses = [lambda: training_loss(model, replicate(model)(partial), target)]
    for loss in losses + [lambda: model.refiner_loss(partial, target)] * frozen:
        model.zero_grad()
        loss().backward()
        gradients = {
            name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None
        }
        assert all(gradient.isfinite().all() for gradient in gradients.values())
        assert all(weight.grad.any() for weight in model.fine.parameters())
        assert any(each.any() for name, each in gradients.items() if not name.startswith("fine.")) != frozen


@pytest.mark.parametrize("variant", ["paper", "local"])
def test_training_the_fine_stage_beats_the_coarse_cloud(variant):
    model = staged(SMALL[0], "fine", trained=False, freeze_host=True, variant=variant, width=16)
    (partial, target), optimizer = new_batch(SMALL[0]), torch.optim.AdamW(model.fine.parameters(), 1e-2)
    for _ in range(25):
        optimizer.zero_grad()
        training_loss(model, model.train()(partial), target).backward()
        optimizer.step()
    coarse, dense = model.eval()(partial)
    assert chamfer_l1(dense, target).mean() < 0.85 * chamfer_l1(coarse, target).mean()


@both_stages
@torch.no_grad()
def test_copies_checkpoints_and_saved_refiners_give_the_same_cloud(kind, stage, tmp_path):
    model, (partial, _) = staged(kind, stage), new_batch(kind)
    model.fine.save_pretrained(tmp_path)
    whole, alone = staged(kind, stage, trained=False), staged(kind, stage, trained=False)
    whole.load_state_dict(model.state_dict())
    alone.fine = SUMIRefiner.from_pretrained(tmp_path)
    expected = model(partial)
    for twin in (whole, alone, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(twin(partial), expected)


@both_stages
@torch.no_grad()
def test_a_stock_checkpoint_loads_strictly_and_unpatch_gives_that_host(kind, stage, caplog):
    stock, model = disturbed(new_host(kind)).double(), staged(kind, stage, freeze_host=True)
    nn.DataParallel(model).load_state_dict(nn.DataParallel(stock).state_dict())
    assert "no refiner weights" in caplog.text and ("coarse stage" in caplog.text) == (stage == "fine")

    assert unpatch(model.double()) is model
    assert repr(model) == repr(stock) and vars(model).keys() == vars(stock).keys()
    assert_close(list(model.state_dict().values()), list(stock.state_dict().values()))
    assert all(weight.requires_grad for weight in model.parameters())


def test_misuse_is_explained_and_leaves_the_model_alone():
    host = new_host(SMALL[1])
    for model, options, message in [
        (host, {"stage": "middle"}, "stage must be 'dense' or"),
        (host, {"stage": "fine"}, 'add variant="paper"'),
        (host, {"stage": "fine", "variant": "paper", "group_size": 3}, "group_size"),
        (nn.Linear(3, 3), {"stage": "coarse", "variant": "paper"}, "only for AdaPoinTr and SymmCompletion"),
    ]:
        with pytest.raises(ValueError, match=message):
            patch(model, **options)
    assert repr(host) == repr(new_host(SMALL[1]))
