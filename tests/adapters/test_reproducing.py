"""Every command of docs/reproducing.md, cut to a step, with the real hosts on small sets."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import small_sets
from benchmarks.real_hosts import importing_from
from tests.adapters.hosts import checkout_or_skip

ROOT = Path(__file__).parents[2]
SCRIPT = "examples/reproduce.py"
BRIEF = {
    "train": "--set max_steps=1 batch_size=1 val_samples=1",
    "table": "--set limit=3",
    "figure": "",
}
NARROW = "--sumi width=16 num_inference_steps=1"


def commands():
    """The script's arguments in each command, once a shell has unrolled the page's loops."""
    blocks = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/reproducing.md").read_text("utf-8"), re.DOTALL)
    echoes = "".join(block.replace(f"python {SCRIPT}", "echo") for block in blocks if SCRIPT in block)
    return subprocess.run(
        ["bash", "-ec", echoes], capture_output=True, text=True, check=True
    ).stdout.splitlines()


def test_the_commands_make_every_table_and_figure(tmp_path, monkeypatch, caplog):
    (tmp_path / "PoinTr").symlink_to(checkout_or_skip("AdaPoinTr"))
    (tmp_path / "SymmCompletion").symlink_to(checkout_or_skip("SymmCompletion"))
    small_sets.write_pcn(tmp_path / "data/PCN", categories=1)
    small_sets.write_shapenet(tmp_path / "data/ShapeNet55-34")
    small_sets.write_mvp(tmp_path / "data/MVP", densities=(2048, 4096, 8192, 16384))
    monkeypatch.chdir(tmp_path)

    def run(command):
        monkeypatch.setattr(sys, "argv", [SCRIPT, *command.split()])
        with importing_from():
            runpy.run_path(str(ROOT / SCRIPT), run_name="__main__")

    for command in commands():
        action = command.split()[0]
        run(f"{command} {BRIEF[action]} {NARROW * (action == 'train' and '--stock' not in command)}")
    assert len(list(tmp_path.glob("*.tex"))) == 12 and len(list(tmp_path.glob("*.pdf"))) == 2
    assert "no refiner weights" not in caplog.text

    for command, message in [
        (f"{commands()[0]} --stock", "began with another network"),
        ("table data/PCN runs/ada runs/ours -o both.tex", "one checkout"),
        ("table data/PCN runs/none -o none.tex", "holds no network"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run(command)
