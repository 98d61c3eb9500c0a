"""Train the surface head alone: python -m benchmarks.completer.head MESHES MODEL -o RUN"""

import argparse
from pathlib import Path

from sumi_refiner import SUMICompletion
from sumi_refiner.training import train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("meshes", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=6600)
    arguments = parser.parse_args()

    model = SUMICompletion.from_pretrained(arguments.model).requires_grad_(False)
    model.surface_head.requires_grad_(True)
    train(
        arguments.meshes,
        arguments.output,
        preset="scratch",
        model=model,
        max_seconds=arguments.seconds,
        batch_size=8,
        scan_points=4096,
        target_points=16384,
        learning_rate=2.5e-3,
        weight_decay=0.05,
        warmup_steps=20,
        decay_share=0.8,
        average_decay=0.99,
        val_every=200,
        val_samples=4,
        workers=0,
        seed=1,
        resume=True,
    )


if __name__ == "__main__":
    main()
