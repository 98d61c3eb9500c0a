"""Options that `complete` and `refine` share."""

from typing import Annotated

from typer import Option

Steps = Annotated[int | None, Option(min=1, help="Reverse diffusion steps. By default the model's.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. By default the GPU if there is one.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace files that are not earlier results for the same input.")
]
Columns = Annotated[
    str | None,
    Option(
        help="Where a table or .bin file has x, y and z: three names or numbers from 1 (2,3,4), "
        "or a name for each column in turn (x,y,z,intensity,ring)."
    ),
]
