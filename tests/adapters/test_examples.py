import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.adapters.hosts import checkout_or_skip

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_a_network_of_ones_own_learns(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["own_network.py", "12"])
    runpy.run_path(str(EXAMPLES / "own_network.py"))
    untrained, coarse, fine = map(float, re.findall(r"CD-L1 (\S+)", capsys.readouterr().out))
    assert fine < coarse < untrained


def test_a_plain_network_gains_with_no_training(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["any_network.py", "9"])
    runpy.run_path(str(EXAMPLES / "any_network.py"))
    stock, patched, tuned = map(float, re.findall(r"CD-L1 (\S+)", capsys.readouterr().out))
    assert tuned <= patched < stock


@pytest.mark.parametrize("example", ["finetune.yaml", "paper.yaml"])
@pytest.mark.parametrize("name", ["AdaPoinTr", "SymmCompletion"])
def test_the_yaml_files_describe_the_stock_pcn_model(name, example):
    stock_file = checkout_or_skip(name) / f"cfgs/PCN_models/{name}.yaml"
    import yaml

    ours = yaml.safe_load((EXAMPLES / name.lower() / example).read_text())["model"]
    stock = yaml.safe_load(stock_file.read_text())["model"]
    stock.pop("coarse_up_factor", None)  # SymmCompletion never reads it
    assert ours == stock | {"NAME": f"{name}SUMI", "sumi": ours["sumi"]}
