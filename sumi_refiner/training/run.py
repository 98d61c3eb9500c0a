"""A run's folder: its record, its best and last models, and the checkpoint that it resumes from.

Every file is written under a temporary name and renamed, and the checkpoint is one file, so a run that is
killed at any moment is whole.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
from torch import Tensor

from sumi_refiner._atomic import atomic_path
from sumi_refiner.data.files import contents
from sumi_refiner.io.folders import is_hidden
from sumi_refiner.training.settings import Settings

FORMAT_VERSION = 1
MODEL_FILE, HOST_FILE = "model.safetensors", "host.safetensors"
# The loader workers of a killed run hold its lock until they notice, which takes up to five seconds.
LOCK_SECONDS = 10


@dataclass(frozen=True)
class Record:
    """What a run was started with. `fingerprint` hashes the names of its train and val samples."""

    preset: str
    data: str
    fingerprint: str
    settings: Settings


@dataclass
class Progress:
    """How far a run has come. `history` has the step and the overall scores of each validation.

    `seconds` is the time spent in training steps, counted only in a run that has `max_seconds`.
    """

    step: int = 0
    best_step: int | None = None
    best_score: float | None = None
    skipped_steps: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    seconds: float = 0.0


class Run:
    """The folder itself is the best model; `last` is the latest one."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.last, self.logs = self.folder / "last", self.folder / "logs"
        self.checkpoint, self._record = self.folder / "checkpoint.safetensors", self.folder / "run.json"
        self._progress = self.folder / "progress.json"

    def record(self) -> Record | None:
        """Return what the run was started with, or None if the folder holds no run."""
        if not self._record.is_file():
            return None
        with _reading(self._record):
            saved = _versioned(self._record.read_text(encoding="utf-8"))
            return Record(settings=Settings(**saved.pop("settings")), **saved)

    def check_free(self) -> None:
        """Refuse a folder that a new run would spoil."""
        if self._record.exists():
            raise ValueError(
                f"{self.folder} already holds a run; continue it with --resume, or name another folder"
            )
        if self.folder.exists() and not all(is_hidden(entry.name) for entry in self.folder.iterdir()):
            raise ValueError(f"{self.folder} is not empty ({contents(self.folder)}); name a new folder")

    def holds_model(self) -> bool:
        """Whether a best model has been saved, under whatever names its `save_pretrained` chose."""
        own = {self.last, self.logs, self.checkpoint}
        return any(
            entry not in own and entry.suffix != ".json" and not is_hidden(entry.name)
            for entry in self.folder.iterdir()
        )

    def check_resumable(self) -> None:
        """A run writes a checkpoint before any model. With that gone, it would start over on top of them."""
        if not self.checkpoint.exists() and (self.holds_model() or any(self.last.glob("*.safetensors"))):
            raise ValueError(
                f"{self.checkpoint} is gone, so the run cannot resume; to go on from its best model, "
                f"start a run in another folder with --start-from {self.folder}"
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the run's only writer, and clear away what an earlier one left half written."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.folder / ".lock").acquire(timeout=LOCK_SECONDS)
        except filelock.Timeout:
            raise ValueError(f"another process is training in {self.folder}") from None
        with lock:
            for folder in (self.folder, self.last):
                for leftover in folder.glob(f".{'[0-9a-f]' * 32}.tmp.*"):
                    leftover.unlink()
            yield

    def write_record(self, record: Record) -> None:
        _write_json(self._record, asdict(record))

    def write_checkpoint(self, tensors: dict[str, Tensor], progress: Progress) -> None:
        metadata = {"progress": json.dumps({"format_version": FORMAT_VERSION, **asdict(progress)})}
        write_tensors(self.checkpoint, tensors, metadata)

    def write_progress(self, progress: Progress) -> None:
        _write_json(self._progress, asdict(progress))

    def with_saved_best(self, progress: Progress) -> Progress:
        """Return a checkpoint's `progress` with the step and score of the best model that the folder holds.

        That model is newer than the checkpoint if the run was killed between the two, or if the checkpoint
        came from a backup.
        """
        if not self.holds_model():
            return replace(progress, best_step=None, best_score=None)
        if not self._progress.exists():
            return progress
        with _reading(self._progress):
            latest = Progress(**_versioned(self._progress.read_text(encoding="utf-8")))
        if latest.best_score is None or (
            progress.best_score is not None and progress.best_score <= latest.best_score
        ):
            return progress
        return replace(progress, best_step=latest.best_step, best_score=latest.best_score)

    def read_checkpoint(self) -> tuple[dict[str, Tensor], Progress]:
        with _reading(self.checkpoint), safetensors.safe_open(self.checkpoint, "pt") as file:
            progress = Progress(**_versioned(file.metadata()["progress"]))
            return {name: file.get_tensor(name).clone() for name in file.keys()}, progress  # noqa: SIM118


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    # Copies, because safetensors refuses weights that are tied.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        file.write(safetensors.torch.save(copies, metadata))
        file.flush()
        os.fsync(file.fileno())  # Or a power cut could leave the new name on an empty file.


def _write_json(path: Path, content: dict[str, Any]) -> None:
    with atomic_path(path) as temporary:
        text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2)
        temporary.write_text(text + "\n", encoding="utf-8")


def _versioned(text: str) -> dict[str, Any]:
    content = dict(json.loads(text))
    version = content.pop("format_version")
    if version != FORMAT_VERSION:
        raise ValueError(f"its format version is {version}, and this sumi-refiner reads {FORMAT_VERSION}")
    return content


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
