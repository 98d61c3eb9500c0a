"""Give a saved network a new surface head: python -m benchmarks.completer.start MODEL -o START

LSTNet and the refiner keep their weights, but for those of each coarse point's children after the second.
"""

import argparse
from pathlib import Path

import torch

from sumi_refiner import SUMICompletion


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    earlier = SUMICompletion.from_pretrained(arguments.model)
    model = SUMICompletion(**earlier.config | {"surface": True, "fine_points": 1024})
    new, old = model.state_dict(), earlier.state_dict()
    model.load_state_dict(new | {name: old[name][: len(new[name])] for name in new.keys() & old.keys()})
    model.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
