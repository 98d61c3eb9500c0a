"""Faking a card changes torch for good, so it gets its own process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="finds a table of torch's by its name in libc10.so")
def test_the_library_on_a_fake_card():
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("fake_card.py")],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
