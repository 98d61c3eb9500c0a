"""What a release stored gives the outputs that it gave there."""

from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from sumi_refiner import SUMICompletion, SUMIRefiner
from sumi_refiner.adapters import patch
from tests.adapters.hosts import new_host
from tests.stored import make

STORED = Path(__file__).parent / "1"
ROUNDING = 1e-4  # Fused kernels add in another order than the release did.


@pytest.mark.parametrize("variant", ["local", "paper"])
@pytest.mark.parametrize(
    ("name", "kind", "outputs"),
    [("refiner", SUMIRefiner, make.refiner_outputs), ("model", SUMICompletion, make.model_outputs)],
)
def test_a_stored_model_gives_its_outputs_and_keeps_them_when_saved_again(
    variant, name, kind, outputs, tmp_path
):
    folder = STORED / f"{name}-{variant}"
    module, expected = kind.from_pretrained(folder), load_file(folder / "outputs.safetensors")
    assert_close(outputs(module), expected, atol=ROUNDING, rtol=0)
    module.save_pretrained(tmp_path)
    assert_close(outputs(kind.from_pretrained(tmp_path)), expected, atol=ROUNDING, rtol=0)


def test_a_patched_checkpoint_names_the_step_that_gives_its_old_output():
    checkpoint = load_file(STORED / "patched.safetensors")
    for strict in (True, False):
        with pytest.raises(RuntimeError, match=r'patch\(model, variant="local"\)'):
            patch(new_host(make.HOST)).load_state_dict(checkpoint, strict=strict)

    model = patch(new_host(make.HOST), variant="local", **make.PATCH_OPTIONS)
    model.load_state_dict(checkpoint)
    expected = load_file(STORED / "outputs.safetensors")["dense"]
    assert_close(make.patched_outputs(model)["dense"], expected, atol=ROUNDING, rtol=0)


def test_a_stored_model_completes_a_scan_as_it_did():
    expected = load_file(STORED / "outputs.safetensors")["completed"]
    assert_close(make.completed_scan(STORED / "model-local")["completed"], expected, atol=ROUNDING, rtol=0)
