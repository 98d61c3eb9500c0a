"""`patch` with its default refiner, on networks that it does not know and with a user's own adapter."""

import copy
import pickle
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from sumi_refiner import SUMIRefiner, refine
from sumi_refiner.adapters import HostAdapter, HostClouds, HostSizes, patch, unpatch
from sumi_refiner.geometry.surface import fill_padding
from sumi_refiner.metrics import chamfer_l1
from tests.adapters.hosts import REAL, SMALL, new_batch, new_host, training_loss
from tests.networks import blurred_box, small_model

Levels = namedtuple("Levels", "coarse dense")
PREDICTION, SCAN, TRUTH = (cloud[None] for cloud in blurred_box(1024))


class Host(nn.Module):
    """Predicts a blurred box, and returns it as `wrap` says."""

    def __init__(self, wrap=None):
        super().__init__()
        self.shift, self.wrap, self.calls = nn.Parameter(torch.zeros(3)), wrap, 0
        self.stages = nn.ModuleList([nn.Linear(3, 5)])

    def forward(self, scan, scale=1):
        self.calls += 1
        dense = (PREDICTION + self.shift) * scale
        self.stages[0](dense[:, ::4])
        return dense if self.wrap is None else self.wrap(dense)


class Adapter(HostAdapter):
    taps = ("stages.0",)

    def sizes(self, host):
        return HostSizes(coarse_points=256, up_factor=4, coarse_dim=5)

    def read(self, result, tapped):
        return HostClouds(result["dense"], result["dense"][:, ::4], coarse_features=tapped["stages.0"])

    def write(self, result, refined):
        return result | {"dense": refined}


@pytest.fixture(scope="module")
def refined():
    return refine(PREDICTION, SCAN)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda dense: dense,
        lambda dense: dense.mT,
        lambda dense: [PREDICTION[:, :9], dense],
        lambda dense: ("label", dense),
        lambda dense: Levels(PREDICTION[:, :9], dense),
    ],
)
@torch.no_grad()
def test_any_module_is_better_at_once_and_returns_what_it_did(wrap, refined):
    model = Host(wrap).eval()
    assert patch(model) is model
    result, expected = model(SCAN), wrap(refined)
    assert type(result) is type(expected)
    assert torch.equal(result[-1], expected[-1])
    assert model.calls == 1 and not hasattr(model, "get_loss")
    assert chamfer_l1(refined, TRUTH) < 0.9 * chamfer_l1(PREDICTION, TRUTH)


@torch.no_grad()
def test_the_hosts_own_arguments_and_a_channels_first_scan_pass_through(refined):
    assert torch.equal(patch(Host().eval())(scan=2 * SCAN.mT, scale=2), 2 * refined)


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(Host(), nn.Identity()),
        lambda: torch.compile(Host(), backend="eager"),
        lambda: torch.jit.trace(Host(), SCAN),
    ],
    ids=["Sequential", "compiled", "traced"],
)
@torch.no_grad()
def test_containers_and_compiled_hosts_are_refined_once(build, refined):
    host = build().eval()
    model = patch(host)
    assert torch.equal(model(SCAN), refined)
    assert unpatch(model) is host
    assert torch.equal(host(SCAN), PREDICTION)


@torch.no_grad()
def test_a_host_with_a_fine_stage_of_its_own_keeps_it():
    host = small_model().eval()
    own, stock = host.fine, host(SCAN)
    model = patch(host)
    assert model.host is host and host.fine is own
    assert torch.equal(model(SCAN).dense, model.fine(stock.dense, partial=SCAN))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda dense, scan: (PREDICTION[:, :9], dense, scan.clone()),
        lambda dense, scan: (PREDICTION[:, :9], dense, PREDICTION[:, :99], torch.eye(4)),
        lambda dense, scan: {"dense": dense.mT, "coarse": PREDICTION[:, :9], "scan": scan.mT},
        lambda dense, scan: {"levels": [PREDICTION, dense], "loss": torch.ones(())},
    ],
    ids=["ends with its input", "dense in the middle", "dict", "nested"],
)
@pytest.mark.parametrize("padding", [0, 1024 - 900, 1024])
@torch.no_grad()
def test_the_dense_cloud_is_the_largest_that_is_not_the_scan(wrap, padding):
    scan = nn.functional.pad(SCAN[:, :900], (0, 0, 0, padding))
    model = patch(Host(lambda dense: wrap(dense, scan)).eval())
    refined = model.fine(PREDICTION, partial=fill_padding(scan))
    assert not torch.equal(refined, PREDICTION)
    assert_close(model(scan), wrap(refined, scan), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda dense: {"dense": dense[0]}, "is a dict.*HostAdapter with its own read and write"),
        (lambda dense: {"a": dense, "b": -dense}, r"\['a'\] and \['b'\], of 1,024 points each.*HostAdapter"),
    ],
)
def test_a_result_without_one_dense_cloud_names_the_remedy(wrap, message):
    with pytest.raises(ValueError, match=message):
        patch(Host(wrap))(SCAN)


@pytest.mark.parametrize("name", ["_forward", "_run", "_refine", "_get_loss", "_stage"])
@torch.no_grad()
def test_a_hosts_own_helpers_are_not_overridden(name, refined):
    helped = type(
        "Helped", (Host,), {name: Host.forward, "forward": lambda self, scan: getattr(self, name)(scan)}
    )
    assert torch.equal(patch(helped().eval())(SCAN), refined)


class ScoresItself(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = Host(lambda dense: (dense.mT, "features"))

    def forward(self, scan, truth=TRUTH):
        return chamfer_l1(self.decoder(scan)[0].mT, truth)


class InnerAdapter(HostAdapter):
    dense_from = "decoder"


def test_a_host_that_scores_itself_scores_the_refined_cloud(refined):
    model = patch(ScoresItself().eval(), adapter=InnerAdapter)
    score = model(SCAN, TRUTH)
    assert_close(score, chamfer_l1(refined, TRUTH))
    score.backward()
    assert any(weight.grad.any() for weight in model.fine.parameters() if weight.grad is not None)
    assert_close(model.refiner_loss(SCAN, TRUTH), patch(Host().eval()).refiner_loss(SCAN, TRUTH))
    assert not model.decoder._forward_hooks


@pytest.mark.parametrize("variant", ["universal", "local", "paper"])
def test_a_users_adapter_brings_the_hosts_features_and_leaves_no_hook(variant, refined):
    model = patch(
        Host(lambda dense: {"dense": dense}), adapter=Adapter(), variant=variant, num_inference_steps=2
    )
    with torch.no_grad():
        assert_close(model.eval()(SCAN)["dense"], refined if variant == "universal" else PREDICTION)
    optimizer = torch.optim.SGD(model.fine.parameters(), 1e-3)
    for _ in range(2):
        chamfer_l1(model.train()(SCAN)["dense"], TRUTH).backward()
        optimizer.step()
    assert model.shift.grad.any()
    assert (model.stages[0].weight.grad is not None and model.stages[0].weight.grad.any()) == (
        variant != "paper"
    )
    assert not model.stages[0]._forward_hooks


@pytest.mark.parametrize("kind", SMALL + REAL)
def test_a_known_host_is_refined_by_the_bundled_weights_whatever_is_loaded(kind, caplog):
    stock, (partial, target) = new_host(kind), new_batch(kind)
    model = patch(new_host(kind))
    model.load_state_dict(stock.state_dict())
    with torch.no_grad():
        expected = SUMIRefiner.from_pretrained()(stock(partial)[-1], partial=partial)
        for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert_close(twin(partial)[-1], expected)
    assert "refiner" not in caplog.text

    training_loss(model, model.train()(partial), target).backward()
    assert model.fine.denoiser.host.output.weight.grad.any()


def test_a_refiner_tuned_in_a_host_works_without_it(tmp_path, refined):
    patch(new_host(SMALL[0])).fine.save_pretrained(tmp_path)
    assert torch.equal(refine(PREDICTION, SCAN, model=tmp_path), refined)


def test_patching_leaves_the_global_generator_alone():
    host, state = new_host(SMALL[0]), torch.get_rng_state()
    patch(host)
    assert torch.equal(torch.get_rng_state(), state)
