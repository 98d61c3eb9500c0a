"""Save what the small hosts predict: python -m benchmarks.universal.collect MESHES HOSTS -o POOL [NAME ...]

Each host completes new scans of the training shapes. "sumi" is the network that version 0.1.0 bundled, in
the folder HOSTS/sumi.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks.universal.hosts import HELD_OUT, HOSTS, STAGES, load_host
from benchmarks.universal.scans import as_batch, crop, host_input, one_view, training_shape
from sumi_refiner import SUMICompletion
from sumi_refiner.data import open_data
from sumi_refiner.data.splits import stable_hash
from sumi_refiner.geometry.shape import Shape, surface_points

# Scans for each host's late stage. Its early stage gets a quarter as many.
SCANS = {"AdaPoinTr": 700, "SnowFlakeNet": 500, "PoinTr": 250, "PCN": 150, "FoldingNet": 100, "sumi": 500}


def predictor(hosts: Path, name: str, stage: str) -> Callable[[np.ndarray], np.ndarray]:
    host = SUMICompletion.from_pretrained(hosts / name) if name == "sumi" else load_host(hosts, name, stage)

    @torch.no_grad()
    def predict(points: np.ndarray) -> np.ndarray:
        dense = host(as_batch(points))[-1][0].numpy()
        return dense[: -len(points)] if name == "PoinTr" else dense  # It appends its input, hints and all.

    return predict


def completed(
    shape: Shape, predict: Callable[[np.ndarray], np.ndarray], hinted: bool, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    truth, cropped = surface_points(shape, 8192, rng), rng.random() < 0.2
    scan = crop(truth, rng) if cropped else one_view(shape, rng, rng.uniform(0.008, 0.02))[:2048]
    prediction = predict(host_input(scan, truth, rng, hinted))
    return {"scan": scan, "prediction": prediction, "cropped": np.array(cropped), **shape._asdict()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("meshes", type=Path)
    parser.add_argument("hosts", type=Path)
    parser.add_argument("names", nargs="*", default=[*HOSTS, "sumi"])
    parser.add_argument("-o", "--output", type=Path, required=True)
    arguments = parser.parse_args()
    data = open_data(arguments.meshes, views=1)
    for name in arguments.names:
        split = "val" if name in HELD_OUT else "train"
        shapes = data.split(split).shapes
        (arguments.output / split).mkdir(parents=True, exist_ok=True)
        for stage in STAGES if split == "train" and name != "sumi" else STAGES[-1:]:
            rng = np.random.default_rng(stable_hash(name + stage))
            predict = predictor(arguments.hosts, name, stage)
            for number in range(SCANS.get(name, 30) // (4 if stage == "early" else 1)):
                shape = training_shape(shapes, int(rng.integers(len(shapes))), rng)
                sample = completed(shape, predict, rng.random() < 0.6, rng)
                np.savez(arguments.output / split / f"{name}-{stage}-{number}.npz", **sample)


if __name__ == "__main__":
    main()
