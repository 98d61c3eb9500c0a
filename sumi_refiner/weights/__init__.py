"""The bundled models. The README.md beside each is its card."""

from pathlib import Path

BUNDLED = Path(__file__).parent
BUNDLED_REFINER = BUNDLED / "refiner"
