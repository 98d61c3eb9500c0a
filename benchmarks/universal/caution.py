"""Teach a refiner what to leave alone: python -m benchmarks.universal.caution MESHES POOL RUN -o MODEL

A right cloud gains a little against another sampling of its shape, which is what training scores, but can
only lose against itself. So the one output that decides, `sure_gain`, is fitted again, as a logistic
regression of whether a cloud should be refined. No other weight changes, and so no cloud that is refined.
"""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from tabulate import tabulate
from torch import Tensor
from torch.nn import functional

from benchmarks.universal.mistakes import spoilt
from benchmarks.universal.samples import Sample, already_right, from_host, imitated
from benchmarks.universal.scans import as_batch
from sumi_refiner import SUMIRefiner
from sumi_refiner.data import open_data
from sumi_refiner.data.augment import block, joined, revolved
from sumi_refiner.geometry.shape import Shape, unit_shape
from sumi_refiner.geometry.survey import survey
from sumi_refiner.metrics import chamfer_l1

KINDS = ("right", "imitated", "right", "host", "right", "imitated")
SAMPLES = {"train": 3600, "val": 720}
# A cloud counts by what it gains or loses, up to this share of its CD-L1.
GREATEST_STAKE = 0.3
WEIGHT_DECAY = 2e-4
MOVED_SHARE = 0.01  # Of validation's right clouds. It sets the threshold.


class Examined(NamedTuple):
    """What `sure_gain` reads (S, 2 width), the share of CD-L1 that refining removes (S,), and the kinds."""

    features: Tensor
    gains: Tensor
    kinds: np.ndarray


def awkward_shape(shapes: Sequence[Shape], rng: np.random.Generator) -> Shape:
    """A shape of which even a right cloud looks blurred or uneven. The meshes have few of them."""
    shape, kind = shapes[rng.integers(len(shapes))], rng.integers(4)
    if kind == 0:  # Flat or slender.
        return unit_shape(
            shape.vertices * rng.permutation([1, *10 ** rng.uniform(-1, 0, 2)]), shape.triangles
        )
    if kind == 1:  # Artists leave faces on top of each other.
        heights = shape.vertices[shape.triangles[:, 0]] @ rng.normal(size=3)
        twice = shape.triangles[heights >= np.quantile(heights, rng.uniform(0.3, 0.9))]
        return shape._replace(triangles=np.concatenate([shape.triangles, twice]))
    if kind == 2:  # A ball, dome or ring.
        angles = np.linspace(0, np.pi * rng.choice([0.5, 1, 1, 2]), 25)
        radii = np.sin(angles) + (angles[-1] > np.pi) * rng.uniform(1.5, 20)
        return unit_shape(*revolved(radii, np.cos(angles), 48))
    parts, thickness = [], 10 ** rng.uniform(-2.3, -1.4)  # Rods, alone or with a small object.
    for _ in range(rng.integers(2, 12)):
        rod = block((thickness, rng.uniform(0.3, 1), thickness), (0, 0, 0), 6)
        turn = Rotation.from_rotvec(np.eye(3)[rng.integers(3)] * rng.choice([np.pi / 2, rng.uniform(0, 3)]))
        parts.append(rod._replace(vertices=turn.apply(rod.vertices) + rng.normal(size=3) * 0.12))
    if rng.random() < 0.6:
        parts.append(shape._replace(vertices=shape.vertices * rng.uniform(0.1, 0.4) + parts[0].vertices[0]))
    return joined(parts)


def samples(meshes: Path, pool: Path, split: str) -> Iterator[tuple[str, Sample]]:
    """`SAMPLES` of the `KINDS` in turn, and then a quarter as many that are spoilt."""
    shapes, rng = list(open_data(meshes, views=1).split(split).shapes), np.random.default_rng(SAMPLES[split])
    shapes += [awkward_shape(shapes, rng) for _ in range(len(shapes) // 3)]
    files = sorted(pool.glob(f"{split}/*.npz"))
    for kind in np.resize(KINDS, SAMPLES[split]):
        if kind == "host":
            yield kind, from_host(files[rng.integers(len(files))], rng)
        else:
            yield kind, already_right(shapes, rng) if kind == "right" else imitated(shapes, rng, right=False)
    rng = np.random.default_rng(SAMPLES[split] + 1)
    for _ in range(SAMPLES[split] // 4):
        scan, truth, right = imitated(shapes, rng, right=True)
        yield "spoilt", (scan, truth, spoilt(right, rng))


@torch.no_grad()
def examine(refiner: SUMIRefiner, cases: Iterable[tuple[str, Sample]]) -> Examined:
    def gain(kind: str, scan: Tensor, truth: Tensor, prediction: Tensor) -> float:
        if kind == "right":
            refiner.denoiser.nodes(survey(prediction, scan, None))
            return -1
        state = refiner(prediction, partial=scan, details=True).state
        refined = refiner.denoiser.points(state._replace(sure_gain=torch.ones(1)))
        return 1 - (chamfer_l1(refined, truth) / chamfer_l1(prediction, truth)).item()

    features, head = [], refiner.denoiser.nodes.error_head
    with head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].flatten())):
        kinds, gains = zip(*((kind, gain(kind, *map(as_batch, case))) for kind, case in cases), strict=True)
    return Examined(torch.stack(features), torch.tensor(gains), np.array(kinds))


def fit(train: Examined, val: Examined) -> tuple[Tensor, Tensor]:
    """The weight (2 width,) and bias of a score that is negative for the clouds to leave alone."""
    features, stakes = train.features.double(), train.gains.abs().clamp(max=GREATEST_STAKE)
    spread = features.std(dim=0)
    standard, layer = (features - features.mean(dim=0)) / spread, torch.nn.Linear(len(spread), 1).double()
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=1000, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        wrong = functional.binary_cross_entropy_with_logits(
            layer(standard)[:, 0], (train.gains > 0).double(), stakes / stakes.mean()
        )
        total = wrong + WEIGHT_DECAY * layer.weight.square().sum()
        total.backward()
        return total

    optimizer.step(loss)
    weight = (layer.weight[0].detach() / spread).float()
    return weight, -(val.features[val.kinds == "right"] @ weight).quantile(1 - MOVED_SHARE)


def report(name: str, val: Examined, moved: Tensor) -> list[str]:
    shares = [moved[val.kinds == "right"].float().mean()]
    for rows in (val.kinds == kind for kind in ("host", "imitated", "spoilt")):
        shares += [(val.gains * moved)[rows].mean(), (moved & (val.gains < 0))[rows].float().mean()]
    return [name, *(f"{share:.1%}" for share in shares)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("meshes", type=Path)
    parser.add_argument("pool", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    refiner = SUMIRefiner.from_pretrained(arguments.run)
    train, val = (examine(refiner, samples(arguments.meshes, arguments.pool, split)) for split in SAMPLES)
    (weight, bias), head = fit(train, val), refiner.denoiser.nodes.error_head
    with torch.no_grad():
        table = [report("before", val, head(val.features)[:, 1] >= 0)]
        # Only the sign decides. At the size of the weights that they replace, these can be trained on.
        scale = head.weight[1].norm() / weight.norm()
        head.weight[1], head.bias[1] = weight * scale, bias * scale
        table.append(report("after", val, head(val.features)[:, 1] >= 0))
    refiner.save_pretrained(arguments.output)
    headings = [
        "validation",
        "right, moved",
        "hosts' gain",
        "worse",
        "imitations'",
        "worse",
        "spoilt",
        "worse",
    ]
    print(tabulate(table, headings, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
