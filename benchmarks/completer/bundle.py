"""Finish the bundled network: python -m benchmarks.completer.bundle MESHES RUN -o MODEL

It calibrates the confidence on the validation shapes, and stores the weights as float16.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch.nn import functional

from benchmarks.completer.cases import REPEAT, cases, distances
from sumi_refiner import SUMICompletion
from sumi_refiner.data import open_data
from sumi_refiner.geometry.shape import Shape
from sumi_refiner.io import Cloud
from sumi_refiner.nn.surface_head import LOGIT_GAIN, TOLERANCES
from sumi_refiner.pipeline import prepare
from sumi_refiner.pipeline.generation import land


def calibrate(model: SUMICompletion, shapes: Sequence[Shape]) -> None:
    """Scale and shift each logit (Platt, 1999): the network is too sure of shapes that it has not seen."""
    logits, right = [], []
    for kind, some in (("upright", shapes[::2]), ("turned", shapes[1::2]), ("holes", shapes[::4])):
        for case in cases(some, kind):
            scan = prepare(Cloud(case.scan))
            with torch.no_grad():
                (landing,), _ = land([scan], model.eval(), None, sample=False)
            points = scan.restore(landing.points[::4].numpy())
            new = distances(points, case.scan) > REPEAT
            logits.append(landing.chances[::4][new].logit(1e-6))
            right.append(torch.from_numpy(distances(points[new], case.truth)[:, None] < TOLERANCES))

    scale, shift = torch.ones(2, requires_grad=True), torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.LBFGS([scale, shift], max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        value = functional.binary_cross_entropy_with_logits(
            torch.cat(logits) * scale + shift, torch.cat(right).float()
        )
        value.backward()
        return value

    optimizer.step(loss)
    print(f"scales {scale.tolist()}, shifts {shift.tolist()}")
    with torch.no_grad():
        head = model.surface_head.head
        head.weight[:2] *= scale[:, None]
        head.bias[:2] = head.bias[:2] * scale + shift / LOGIT_GAIN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("meshes", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--finder", type=Path, help="of up, from `up.py`; by default the run's own")
    parser.add_argument("-o", "--output", type=Path, required=True)
    arguments = parser.parse_args()

    trained = SUMICompletion.from_pretrained(arguments.run)
    model = SUMICompletion(**trained.config | {"finds_up": True, "dense_points": 12288})
    finder = safetensors.torch.load_file(arguments.finder) if arguments.finder else {}
    model.load_state_dict(
        trained.state_dict() | {f"up_finder.{name}": value for name, value in finder.items()}
    )
    calibrate(model, list(open_data(arguments.meshes, views=1).val.shapes))
    model.half().save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
