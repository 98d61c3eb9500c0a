"""The hosts' unedited main.py, with the examples' yaml files, on a small set in PCN's layout.

These take minutes, and need the checkouts and the packages in examples/*/requirements.txt.
"""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sumi_refiner.data.layouts import open_data
from sumi_refiner.io import write_points
from tests.adapters.hosts import SHRUNKEN, checkout_or_skip, new_host

EXAMPLES = Path(__file__).parents[2] / "examples"
LAUNCH = [Path(__file__).with_name("launch_on_cpu.py"), "launch", "main.py"]
AIRPLANE = "02691156"


@pytest.fixture(params=["AdaPoinTr", "SymmCompletion"])
def name(request):
    checkout_or_skip(request.param)
    for package in ("open3d", "cv2", "timm", "tensorboardX", "transforms3d"):
        if getattr(importlib.util.find_spec(package), "origin", None) is None:
            pytest.skip(f"the hosts' runners need {package}")
    return request.param


@pytest.fixture
def checkout(name, tmp_path):
    """A copy of the host, since its runner writes beside itself, with a stock checkpoint."""
    copy = shutil.copytree(checkout_or_skip(name), tmp_path / name, ignore=shutil.ignore_patterns(".git"))
    weights = torch.nn.DataParallel(new_host(f"real {name}")).state_dict()
    torch.save({"base_model": weights}, copy / "stock.pth")
    return copy


def write_pcn(checkout, shared_data, counts):
    data = open_data(shared_data / "objects", target_points=2048, augment=False, views=1)
    index = {"taxonomy_id": AIRPLANE, "taxonomy_name": "airplane"}
    for split, count in counts.items():
        index[split] = [f"shape{row}" for row in range(count)]
        for row, shape in enumerate(index[split]):
            scan, target = data.split(split)[row]
            clouds = {f"partial/{AIRPLANE}/{shape}/{view:02}": scan[scan.any(1)][:1500] for view in range(8)}
            for stem, points in (clouds | {f"complete/{AIRPLANE}/{shape}": target}).items():
                path = checkout / "small" / split / f"{stem}.pcd"
                path.parent.mkdir(parents=True, exist_ok=True)
                write_points(path, points)
    (checkout / "small" / "PCN.json").write_text(json.dumps([index]))
    settings = {
        "NAME": "PCN",
        "CATEGORY_FILE_PATH": "small/PCN.json",
        "N_POINTS": 2048,
        "PARTIAL_POINTS_PATH": "small/%s/partial/%s/%s/%02d.pcd",
        "COMPLETE_POINTS_PATH": "small/%s/complete/%s/%s.pcd",
        "CARS": False,
    }
    (checkout / "cfgs/dataset_configs/PCN.yaml").write_text(json.dumps(settings))


def write_config(name, checkout, example, **sumi):
    """An example's yaml file, shrunk to one epoch of a small model."""
    import yaml

    config = yaml.safe_load((EXAMPLES / name.lower() / example).read_text())
    model = config["model"]
    for key, value in (SHRUNKEN[name] | {"sumi": sumi}).items():
        model[key] = model[key] | value if isinstance(value, dict) else value
    (checkout / example).write_text(yaml.safe_dump(config | {"total_bs": 2, "max_epoch": 0}))


def run(checkout, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=checkout, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout + done.stderr


def reported_cd_l1(output):
    return float(re.findall(r"Overall\s+\S+\s+(\S+)", output)[-1])


def test_train_validate_save_resume_and_test(name, checkout, shared_data):
    # PoinTr's validation divides by zero with fewer than ten samples.
    write_pcn(checkout, shared_data, {"train": 4, "test": 10 if name == "AdaPoinTr" else 2})
    write_config(name, checkout, "finetune.yaml")
    command = [*LAUNCH, "--config", "finetune.yaml", "--num_workers", "0"]
    experiment = checkout / "experiments/finetune/default"

    started = run(checkout, *command, "--start_ckpts", "stock.pth")
    saved_config = experiment / "config.yaml"
    saved_config.write_text(saved_config.read_text().replace("\nmax_epoch: 0", "\nmax_epoch: 1"))
    resumed = run(checkout, *command, "--resume")
    assert "[Training] EPOCH: 1" in resumed and "[Training] EPOCH: 0" not in resumed
    tested = run(checkout, *command, "--test", "--ckpts", experiment / "ckpt-last.pth")
    stock = run(checkout, *command, "--test", "--ckpts", "stock.pth")

    assert "no refiner weights" not in started + resumed + tested + stock  # It comes trained.
    # Four steps need not better the bundled refiner, but the test must have loaded what they made.
    assert reported_cd_l1(tested) != reported_cd_l1(stock)
    assert ("EMDistance" in tested) == (name == "AdaPoinTr") and "'nan'" not in tested
    before, after = (
        torch.load(path, weights_only=True)["base_model"]
        for path in (checkout / "stock.pth", experiment / "ckpt-last.pth")
    )
    assert all(torch.equal(value, after[key]) for key, value in before.items())


def test_the_paper_variant_trains_under_torchrun_with_spawned_workers(name, checkout, shared_data):
    write_pcn(checkout, shared_data, {"train": 4, "test": 20 if name == "AdaPoinTr" else 2})
    write_config(name, checkout, "paper.yaml", width=16, num_inference_steps=2)
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
    ]
    options = ["--launcher", "pytorch", "--num_workers", "1", "--start_ckpts", "stock.pth"]
    output = run(checkout, *torchrun, *LAUNCH, "--config", "paper.yaml", *options)
    experiment = checkout / "experiments/paper/default"

    assert any("no refiner weights" in log.read_text() for log in experiment.glob("*.log"))
    assert "init distributed in rank 1" in output and reported_cd_l1(output) > 0
    weights = torch.load(experiment / "ckpt-last.pth", weights_only=True)["base_model"]
    assert any(key.startswith("fine.") for key in weights)
    assert all(value.isfinite().all() for value in weights.values())


def test_the_example_script_improves_a_stock_checkpoint(name, checkout):
    write_config(name, checkout, "finetune.yaml")
    options = ["--config", "finetune.yaml", "--checkpoint", "stock.pth", "--steps", "4", "--batch", "1"]
    output = run(checkout, EXAMPLES / name.lower() / "finetune.py", checkout, *options, "-o", "refiner")
    stock, patched, tuned = map(float, re.findall(r"^\D+: CD-L1 (\S+)", output, re.MULTILINE))
    # The run chose its best model in batches of one, which round another way than those scored here.
    assert patched < stock and tuned < stock and (checkout / "refiner/model.safetensors").is_file()
