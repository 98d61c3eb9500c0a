"""`sumi-refiner launch`."""

import traceback
from pathlib import Path
from typing import Annotated

import typer

# Everything after the script's name is the script's, `--help` included.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def launch(
    script: Annotated[Path, typer.Argument(help="The host's script, such as main.py.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own arguments.")] = None,
) -> None:
    """Run an unedited script of PoinTr or SymmCompletion, with nothing to compile.

    Its yaml file can then name the model AdaPoinTrSUMI or SymmCompletionSUMI. For several GPUs:
    torchrun --nproc-per-node 2 --no-python sumi-refiner launch main.py --launcher pytorch ...
    """
    if not script.is_file():
        raise ValueError(
            f"{script} is not a file; run this in the host's checkout, with the path of its main.py"
        )
    from sumi_refiner.adapters.launching.launcher import run_script

    try:
        run_script(script, arguments or [])
    except Exception:
        # The script's errors are not ours to shorten to one line.
        traceback.print_exc()
        raise typer.Exit(1) from None
