"""Train the surface head alone: python -m benchmarks.completer.head MESHES MODEL -o RUN

It sees more of the scans that it judges worst: whole ones, and those whose up was mistaken.
"""

import argparse
from pathlib import Path

from sumi_refiner import SUMICompletion
from sumi_refiner.data.simulate import SHARES
from sumi_refiner.training import train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("meshes", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=720)
    arguments = parser.parse_args()

    SHARES.update(whole=0.35, lying=0.2, tumble=0.08)
    model = SUMICompletion.from_pretrained(arguments.model).requires_grad_(False)
    model.surface_head.requires_grad_(True)
    train(
        arguments.meshes,
        arguments.output,
        preset="finetune",
        model=model,
        max_seconds=arguments.seconds,
        batch_size=8,
        scan_points=4096,
        target_points=16384,
        learning_rate=2.5e-3,
        decay_share=0.9,
        average_decay=0.99,
        val_every=10_000,
        val_samples=16,
        workers=0,
        seed=1,
    )


if __name__ == "__main__":
    main()
