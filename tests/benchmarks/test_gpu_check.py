import sys

import pytest
import torch

from benchmarks import gpu, gpu_check, timing


def test_it_goes_on_past_failures_and_reports_each_part(tmp_path):
    tests = {
        "crash": ["-c", "print('before'); raise OSError('no card')"],
        "fine": ["-c", "print('== 1 passed, 7 skipped in 61.76s (0:01:01) ==')"],
    }
    assert not gpu_check.check(tests, {"timing": ["-c", "print('| 2 ms |')"]}, 600, tmp_path / "report")
    report = (tmp_path / "report").read_text()
    for text in (
        "| crash | FAILED",
        "before",
        "OSError: no card",
        "| fine | passed",
        "| 1 passed, 7 skipped |",
        "| 2 ms |",
    ):
        assert text in report
    assert gpu_check.check({}, {"fine": tests["fine"]}, 600, tmp_path / "report")


def test_a_part_that_hangs_is_ended(tmp_path):
    hang = ["-c", "import time; time.sleep(3600)"]
    assert not gpu_check.check({"test": hang}, {"timing": hang}, 0.5, tmp_path / "report")
    assert (tmp_path / "report").read_text().count("| OUT OF TIME |") == 2


def test_with_no_card_it_does_not_pass(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    monkeypatch.setattr(sys, "argv", ["gpu_check"])
    with pytest.raises(SystemExit, match="needs a CUDA device"):
        gpu_check.main()


def test_it_names_every_group_of_timings_and_real_files():
    assert list(gpu.GROUPS) == gpu_check.TIMINGS
    assert all((gpu_check.ROOT / file).is_file() for file in gpu_check.OTHER_TESTS)


@pytest.mark.parametrize("group", [name for name in gpu.GROUPS if name not in ("hosts", "paper")])
def test_the_timings_run_on_the_cpu(group, monkeypatch):
    monkeypatch.setattr(timing, "_seconds_a_call", lambda *arguments: 1.0)
    with torch.random.fork_rng(devices=[]):
        assert list(gpu.GROUPS[group](gpu.REHEARSAL))
