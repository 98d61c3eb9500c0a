import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sumi_refiner.adapters.launching.launcher import with_local_rank
from sumi_refiner.cli import main

HERE = Path(__file__).parent


def test_launch_runs_a_script_with_all_that_a_host_needs(tmp_path):
    arguments = ["--config", "a b.yaml", "--help", "-x"]
    command = [sys.executable, "-c", "from sumi_refiner.cli import main; main()", "launch"]
    run = subprocess.run(
        [*command, HERE / "toy_checkout" / "main.py", *arguments],
        cwd=tmp_path,
        env=os.environ | {"LOCAL_RANK": "1", "PYTHONPATH": str(HERE.parents[1]), "MPLBACKEND": "agg"},
        capture_output=True,
        text=True,
    )

    assert "Traceback" in run.stderr and run.stderr.endswith("ValueError: the script's own error\n"), (
        run.stderr
    )
    assert run.returncode == 1
    assert json.loads(run.stdout) == {
        "arguments": [*arguments, "--local_rank", "1"],
        "model": ["AdaPoinTrSUMI", True, 16],
        "pixels": [255, 0, 0] * 4,
        "text": [1, 2],
        "picks": [0, 2],
    }
    assert run.stderr.count("no refiner weights") == 1
    assert "no refiner weights" in (tmp_path / "experiment.log").read_text()


def test_a_rank_is_added_only_under_torchrun_and_only_once(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    assert with_local_rank(["--test"]) == ["--test"]
    monkeypatch.setenv("LOCAL_RANK", "3")
    for given in (["--local_rank", "2"], ["--local_rank=2"]):
        assert with_local_rank(given) == given


def test_a_missing_script_is_one_line(tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["launch", str(tmp_path / "main.py")])
    assert capsys.readouterr().err.count("main.py is not a file") == 1
