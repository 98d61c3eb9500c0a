"""Store tiny models, and what they output, with the release that is on the path: python make.py FOLDER

The folder "1" was made at commit 1ac2ab5, from that commit's checkout.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from sumi_refiner import complete
from sumi_refiner.adapters import patch
from tests.adapters.hosts import new_batch, new_host
from tests.networks import box_corner, disturbed, host_tensors, random_cloud, small_model, small_refiner

HOST = "small AdaPoinTr"
PATCH_OPTIONS = {"width": 8, "group_size": 2, "num_inference_steps": 3}


@torch.no_grad()
def refiner_outputs(refiner):
    coarse, *features = host_tensors()
    given = {"partial": random_cloud(60, 7), "initial": coarse.repeat_interleave(4, 1) + random_cloud(96) / 9}
    return {
        "default": refiner(coarse, *features, **given),
        "seeded": refiner(
            coarse, *features, num_inference_steps=5, generator=torch.Generator().manual_seed(1)
        ),
    }


@torch.no_grad()
def model_outputs(model):
    return {"dense": model(box_corner(200)).dense}


@torch.no_grad()
def patched_outputs(model):
    return {"dense": model(new_batch(HOST)[0])[-1]}


def completed_scan(folder):
    return {
        "completed": torch.from_numpy(complete(box_corner(3000)[0].numpy(), model=folder, count=200)[3000:])
    }


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for variant in ("local", "paper"):
        refiner = disturbed(small_refiner(variant, width=8, up_factor=4, group_size=2)).eval()
        model = disturbed(small_model(variant, width=8, refiner_width=8, frame="scan")).eval()
        for name, module, outputs in (("refiner", refiner, refiner_outputs), ("model", model, model_outputs)):
            module.save_pretrained(root / f"{name}-{variant}")
            save_file(outputs(module), root / f"{name}-{variant}" / "outputs.safetensors")
    patched = patch(new_host(HOST), variant="local", **PATCH_OPTIONS)
    disturbed(patched.fine)
    save_file(patched.state_dict(), root / "patched.safetensors")
    save_file(patched_outputs(patched) | completed_scan(root / "model-local"), root / "outputs.safetensors")
