"""The whole speed table for this machine: python -m benchmarks.speed

Rows beside the real hosts need SUMI_POINTR and SUMI_SYMMCOMPLETION set to their checkouts.
"""

from collections.abc import Iterator

import torch

from benchmarks import gpu, hosts, loaders, network, operators, scans
from benchmarks.completer import speed
from benchmarks.timing import Row, print_table


def rows() -> Iterator[Row]:
    for source in (operators.cpu_rows, hosts.rows, network.cpu_rows, speed.rows, scans.rows, loaders.rows):
        yield from source()
    if torch.cuda.is_available():
        for group in gpu.GROUPS.values():
            yield from group(gpu.CARD)


if __name__ == "__main__":
    print_table(rows())
