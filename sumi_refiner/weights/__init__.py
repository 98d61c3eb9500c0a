"""The bundled model. README.md in this folder is its card."""

from pathlib import Path

BUNDLED = Path(__file__).parent
