"""Test and time every public path on a card, into one report: python -m benchmarks.gpu_check

Each part has its own process, because a kernel's fault spoils every later call in it, and its own time limit.
The report is rewritten after each part, so it survives whatever ends the check.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
# Besides every test_*_cuda.py. The first runs on a card too if there is one; the second compiles for two.
OTHER_TESTS = ["tests/adapters/test_extensions.py", "tests/ops/compiled_triton.py"]
# Those of `benchmarks.gpu`, which is not imported, so that a broken installation is reported like any fault.
TIMINGS = ["refine", "completion", "operators", "without-triton", "training", "hosts", "paper"]
PACKAGES = "torch triton numba numpy diffusers accelerate trimesh python-neo-lzf pytest pytorch3d"
TESTS_SHARE, ONE_TIMINGS_SHARE = 0.5, 0.2  # The most that each may take of the whole time.


class Outcome(NamedTuple):
    """How a part went: "passed", "FAILED" or "OUT OF TIME"."""

    name: str
    status: str
    seconds: float
    output: str


def run(name: str, arguments: list[str], deadline: float, **environment: str) -> Outcome:
    """Run Python with `arguments`, until it ends or `time.monotonic` reaches `deadline`."""
    start = time.monotonic()
    if start >= deadline:
        return Outcome(name, "OUT OF TIME", 0, "")
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"} | environment
    with tempfile.TemporaryFile() as log:  # A pipe would stay open in the loader workers of a killed part.
        try:
            result = subprocess.run(
                [sys.executable, *arguments],
                stdout=log,
                stderr=log,
                cwd=ROOT,
                env=variables,
                timeout=deadline - start,
            )
            status = "FAILED" if result.returncode else "passed"
        except subprocess.TimeoutExpired:
            status = "OUT OF TIME"
        log.seek(0)
        output = "\n".join(log.read().decode(errors="replace").splitlines())
    return Outcome(name, status, time.monotonic() - start, output)


def check(tests: dict[str, list[str]], timings: dict[str, list[str]], seconds: float, report: Path) -> bool:
    """Run the tests side by side, then the timings one by one, and say whether all of them passed."""
    start, cores, outcomes = time.monotonic(), _cores(), []

    def record(outcome: Outcome) -> None:
        outcomes.append(outcome)
        print(f"{outcome.status}: {outcome.name}, {outcome.seconds:.0f} s", flush=True)
        report.write_text(_report([*tests, *timings], outcomes), encoding="utf-8")

    # Tests spend their time on imports and on compiling kernels, and hardly load the card.
    with ThreadPoolExecutor(max(1, cores // 2)) as pool:
        deadline = start + TESTS_SHARE * seconds
        threads = str(min(2, cores))
        running = [pool.submit(run, *test, deadline, OMP_NUM_THREADS=threads) for test in tests.items()]
        for finished in as_completed(running):
            record(finished.result())
    for timing in timings.items():
        record(run(*timing, min(start + seconds, time.monotonic() + ONE_TIMINGS_SHARE * seconds)))
    return all(outcome.status == "passed" for outcome in outcomes)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _report(names: list[str], outcomes: list[Outcome]) -> str:
    by_name = {outcome.name: outcome for outcome in outcomes}
    parts = [by_name.get(name, Outcome(name, "NOT RUN", 0, "")) for name in names]
    versions = ", ".join(f"{package} {_version(package)}" for package in PACKAGES.split())
    lines = ["# GPU check", "", versions, "", "| part | result | seconds | tests |", "|---|---|--:|---|"]
    lines += [f"| {part.name} | {part.status} | {part.seconds:.0f} | {_tally(part)} |" for part in parts]
    for part in parts:
        if part.output:
            lines += ["", f"## {part.name}: {part.status}", "", "```", part.output, "```"]
    return "\n".join(lines) + "\n"


def _tally(part: Outcome) -> str:
    """pytest's last line, which shows a part that passed by skipping."""
    found = re.search(r"= ([^=\n]+) in [\d.]+s[^\n]*\Z", part.output)
    return found[1] if found else ""


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "parts", nargs="*", metavar="WORD", help="run only the parts with such a word in their name"
    )
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--minutes", type=float, default=9.5, help="the time limit of the whole check")
    parser.add_argument("--rehearse", action="store_true", help="let the CPU play the card, at small sizes")
    arguments = parser.parse_args()
    flags = ["--rehearse"] if arguments.rehearse else []
    if not arguments.rehearse:
        # With no card every test would skip, and the check would pass.
        probe = run("card", ["-c", "import torch; torch.zeros(1, device='cuda')"], time.monotonic() + 60)
        if probe.status != "passed":
            cause = probe.output.rpartition("\n")[2] or "it did not answer"
            sys.exit(f"gpu-check needs a CUDA device ({cause}); --rehearse runs without one")
        arguments.minutes -= probe.seconds / 60

    files = [path.relative_to(ROOT).as_posix() for path in sorted(ROOT.glob("tests/**/test_*_cuda.py"))]
    pytest = ["-m", "pytest", "-v", "--no-header", "--tb=short", "-p", "no:cacheprovider", *flags]
    tests = {file: [*pytest, file] for file in [*files, *OTHER_TESTS]}
    timings = {f"timing of {group}": ["-m", "benchmarks.gpu", group, *flags] for group in TIMINGS}
    if arguments.parts:
        tests, timings = (
            {name: part for name, part in parts.items() if any(word in name for word in arguments.parts)}
            for parts in (tests, timings)
        )
        if not tests and not timings:
            parser.error(f"no part has {' or '.join(arguments.parts)} in its name")
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    passed = check(tests, timings, 60 * arguments.minutes, arguments.output)
    print(f"The report is {arguments.output}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
