"""Run a host's own script with the stand-ins installed and the patched models in its registry."""

import importlib.util
import logging
import os
import runpy
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from sumi_refiner.adapters.launching.extensions import install_extensions
from sumi_refiner.adapters.launching.plotting import restore_plotting_calls
from sumi_refiner.adapters.patching import register_models

# Tells a spawned process, such as a DataLoader worker, which script its parent is running.
_SCRIPT_VARIABLE = "SUMI_LAUNCHED_SCRIPT"


def run_script(script: Path, arguments: Sequence[str]) -> None:
    """Do what `python SCRIPT ARGUMENTS...` does, in this process, once it is prepared for a host."""
    sys.argv = [str(script), *with_local_rank(arguments)]
    script = script.resolve()
    sys.path.insert(0, str(script.parent))
    os.environ[_SCRIPT_VARIABLE] = str(script)
    _prepare_process()

    main = ModuleType("__main__")
    main.__file__ = str(script)
    # multiprocessing starts a spawned process by running the module that `__main__.__spec__` names. Naming
    # this one, not the script, lets the last lines of this file prepare that process too.
    main.__spec__ = importlib.util.find_spec(__name__)
    sys.modules["__main__"] = main
    exec(compile(script.read_bytes(), script, "exec"), vars(main))


def with_local_rank(arguments: Sequence[str]) -> list[str]:
    """Add the `--local_rank` that the hosts expect, where torchrun sets only the variable `LOCAL_RANK`."""
    given = any(argument.partition("=")[0] == "--local_rank" for argument in arguments)
    if given or "LOCAL_RANK" not in os.environ:
        return list(arguments)
    return [*arguments, "--local_rank", os.environ["LOCAL_RANK"]]


def _prepare_process() -> None:
    install_extensions()
    restore_plotting_calls()
    sys.meta_path.insert(0, _ModelsFinder())
    logger = logging.getLogger("sumi_refiner")
    logger.addHandler(_HostLogHandler())
    logger.setLevel(logging.WARNING)
    logger.propagate = False


class _ModelsFinder(MetaPathFinder):
    """Waits for the script to import `models`, since it may first have to set up its own path."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname) if fullname == "models" else None
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _RegisteringLoader(fullname, spec.loader.path)
        return spec


class _RegisteringLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if registry := getattr(sys.modules.get("models.build"), "MODELS", None):
            register_models(registry)


class _HostLogHandler(logging.StreamHandler):
    """Shows our notices, which the hosts would mute, and copies them into the log that holds the scores."""

    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        for logger in list(logging.root.manager.loggerDict.values()):
            for handler in getattr(logger, "handlers", []):
                if isinstance(handler, logging.FileHandler):
                    handler.handle(record)


if __name__ == "__mp_main__":
    _prepare_process()
    globals().update(runpy.run_path(os.environ[_SCRIPT_VARIABLE], run_name=__name__))
