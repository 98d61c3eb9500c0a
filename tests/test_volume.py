import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from sumi_refiner.nn.volume import Convolution, Symmetries, doubled, halved

VOLUME = torch.randn(1, 8, 8, 8, 6, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_convolution_is_torchs_own(dtype):
    layer, volume = Convolution(6, 4).to(dtype), VOLUME.to(dtype)
    expected = functional.conv3d(functional.silu(volume).movedim(4, 1), layer.weight, layer.bias, padding=1)
    assert_close(layer(volume), expected.movedim(1, 4))


def test_halving_gathers_blocks_and_doubling_undoes_it():
    assert torch.equal(halved(VOLUME)[0, 1, 2, 3], VOLUME[0, 2:4, 4:6, 6:8].flatten())
    assert torch.equal(doubled(halved(VOLUME)), VOLUME)


def test_a_cell_reaches_its_images_rows_and_ring_and_nothing_else():
    torch.manual_seed(0)
    layer, changed = Symmetries(8, 6, 8), VOLUME.clone()
    changed[0, 0, 2, 1] += 5 * torch.arange(6)
    reached = (layer(changed) - layer(VOLUME))[0].abs().amax(dim=3) > 1e-6
    for cell in [(7, 2, 1), (0, 2, 6), (7, 2, 6), (0, 5, 1), (1, 2, 0), (3, 2, 1), (0, 7, 1), (6, 2, 7)]:
        assert reached[cell], cell
    assert not reached[3, 2, 4] and not reached[1:, 3].any()
