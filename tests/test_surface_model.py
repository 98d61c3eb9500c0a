import pytest
import torch
from torch.testing import assert_close

from sumi_refiner import SUMICompletion
from tests.networks import box_corner, disturbed, small_model

SCANS = torch.cat([box_corner(300), box_corner(300, (0.5, 1, 0.7), seed=1)])
TRUTH = torch.cat([SCANS, -SCANS], dim=1)


def surface_model(variant="local", **options):
    return small_model(variant, frame="scan", surface=True, **options)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("variant", ["local", "paper"])
def test_every_weight_but_the_up_finders_learns(variant):
    model = disturbed(surface_model(variant, finds_up=True))
    model.loss(model(SCANS, target=TRUTH, generator=seeded(0), details=True), TRUTH).backward()
    for name, weight in model.named_parameters():
        assert (weight.grad is None) == name.startswith("up_finder."), name
        assert weight.grad is None or weight.grad.isfinite().all(), name


def test_training_lowers_the_loss():
    model = surface_model()
    optimizer, losses = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(12):
        losses.append(model.loss(model(SCANS, generator=seeded(0), details=True), TRUTH))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.95 * losses[0]


@torch.no_grad()
def test_noise_reaches_the_coarse_shape_only_in_a_sample():
    model = disturbed(surface_model()).eval()
    assert torch.equal(*(model(SCANS, generator=seeded(seed)).coarse for seed in (0, 1)))
    first, again, second = (model(SCANS, generator=seeded(seed), sample=True).coarse for seed in (0, 0, 1))
    assert torch.equal(first, again) and (first - second).norm(dim=2).mean() > 0.005


@torch.no_grad()
def test_it_is_saved_whole_and_has_the_promised_counts(tmp_path):
    model = disturbed(surface_model(finds_up=True)).eval()
    model.save_pretrained(tmp_path)
    loaded = SUMICompletion.from_pretrained(tmp_path)
    assert_close(loaded.state_dict(), model.state_dict())
    assert_close(loaded(SCANS), model(SCANS))
    assert [cloud.shape[1] for cloud in loaded(SCANS)] == [32, 64, 128]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: small_model(surface=True), 'needs frame="scan"'),
        (lambda: small_model(frame="scan", finds_up=True), "needs surface=True"),
        (lambda: small_model()(SCANS, sample=True), "surface=True"),
    ],
)
def test_what_needs_a_surface_head_says_so(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
