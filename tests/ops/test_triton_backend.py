"""Triton decides between interpreting and compiling when it is imported, so each gets its own process."""

import importlib.util
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs triton")
@pytest.mark.parametrize(("file", "interpret"), [("interpreted_triton.py", "1"), ("compiled_triton.py", "0")])
def test_kernels_without_a_card(file, interpret):
    if (
        interpret == "1"
        and Version(version("triton")) < Version("3.2")
        and Version(version("numpy")).major > 1
    ):
        pytest.skip("this Triton's interpreter needs numpy 1")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name(file)],
        env=os.environ | {"TRITON_INTERPRET": interpret},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
