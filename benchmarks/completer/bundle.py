"""Join a network and a finder of up: python -m benchmarks.completer.bundle RUN FINDER -o MODEL"""

import argparse
from pathlib import Path

import safetensors.torch

from sumi_refiner import SUMICompletion


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("finder", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    arguments = parser.parse_args()

    trained = SUMICompletion.from_pretrained(arguments.run)
    model = SUMICompletion(**trained.config | {"finds_up": True, "dense_points": 16384})
    finder = safetensors.torch.load_file(arguments.finder)
    model.load_state_dict(
        trained.state_dict() | {f"up_finder.{name}": value for name, value in finder.items()}
    )
    model.half().save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
