"""Give a saved network a new surface head: python -m benchmarks.completer.start MODEL -o START

All else keeps its weights, and so does the layer that finds the object's box.
"""

import argparse
import json
from pathlib import Path

import safetensors.torch
import torch

from sumi_refiner import SUMICompletion


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    config = json.loads((arguments.model / "config.json").read_text())
    del config["class"], config["format_version"]
    model = SUMICompletion(**config)
    kept = {
        name: weight
        for name, weight in safetensors.torch.load_file(arguments.model / "model.safetensors").items()
        if not name.startswith("surface_head.") or name.startswith("surface_head.margins.")
    }
    model.load_state_dict(model.state_dict() | kept)
    model.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
