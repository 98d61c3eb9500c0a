import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sumi_refiner import SUMICompletion
from sumi_refiner.training import train
from tests.training import runs

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="exact on the CPU; needs Linux's loopback"
)


def start(*arguments, **environment):
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())} | environment
    command = [sys.executable, "-m", "tests.training.runs", *arguments]
    return subprocess.Popen(command, env=environment, cwd=ROOT)


def finish(*processes):
    try:
        return [process.wait(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_a_run_killed_while_saving_resumes_bit_for_bit(boxes, tmp_path):
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"
    assert finish(start("die_while_saving", boxes, killed, TMPDIR=str(tmp_path))) == [-signal.SIGKILL]
    assert list(killed.glob(".*.tmp.*"))
    assert not list(tmp_path.glob("sumi*")) + list(tmp_path.glob("tmp*"))
    SUMICompletion.from_pretrained(killed)

    assert train(boxes, killed, resume=True) == train(boxes, unbroken, **runs.KILLED)
    torch.testing.assert_close(runs.saved_tensors(killed), runs.saved_tensors(unbroken), rtol=0, atol=0)
    assert not list(killed.glob(".*.tmp.*"))


def test_a_script_with_no_main_guard_trains_with_spawned_workers(boxes, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import multiprocessing\n"
        "from sumi_refiner.training import train\n"
        "multiprocessing.set_start_method('spawn', force=True)\n"
        f"train({str(boxes)!r}, {str(tmp_path / 'run')!r}, max_steps=1, workers=1, **{runs.QUICK})\n"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": str(torch.get_num_threads())}
    subprocess.run([sys.executable, script], env=environment, check=True, timeout=300)
    train(boxes, tmp_path / "here", max_steps=1, **runs.QUICK)
    torch.testing.assert_close(runs.saved_tensors(tmp_path / "run"), runs.saved_tensors(tmp_path / "here"))


def test_two_processes_give_the_gradients_and_table_of_one(boxes, tmp_path):
    group = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    pair = [
        start("one_of_two", boxes, tmp_path, RANK=rank, LOCAL_RANK=rank, OMP_NUM_THREADS="1", **group)
        for rank in "01"
    ]
    assert finish(*pair) == [0, 0]
    for variant in runs.UPSAMPLING:
        alone = runs.first_gradients(boxes, tmp_path / f"{variant} alone", variant)
        assert max(gradient.abs().max() for gradient in alone.values()) > 1e-2
        for rank in "01":
            torch.testing.assert_close(load_file(tmp_path / f"{variant}{rank}"), alone, rtol=0, atol=1e-5)
    alone = runs.ragged_gradients(tmp_path / "ragged alone")
    for rank in "01":
        torch.testing.assert_close(load_file(tmp_path / f"ragged{rank}"), alone, rtol=0, atol=1e-6)
    assert (tmp_path / "table0").read_text() == (tmp_path / "table1").read_text() == runs.table(boxes)
