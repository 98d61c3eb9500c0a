"""The whole speed table for this machine: python -m benchmarks.speed [--gpu-only]

Rows beside the real hosts need SUMI_POINTR and SUMI_SYMMCOMPLETION set to their checkouts.
"""

import argparse
from collections.abc import Iterator

import torch

from benchmarks import hosts, network, operators
from benchmarks.timing import Row, print_table


def rows(gpu_only: bool) -> Iterator[Row]:
    if not gpu_only:
        from benchmarks import loaders, scans  # They need extras that a GPU check does not.

        for source in (operators.cpu_rows, hosts.rows, network.cpu_rows, scans.rows, loaders.rows):
            yield from source()
    if torch.cuda.is_available():
        yield from operators.gpu_rows()
        yield from hosts.rows("cuda")
        yield from network.gpu_rows()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gpu-only", action="store_true")
    print_table(rows(parser.parse_args().gpu_only))
