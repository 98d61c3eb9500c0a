"""The training loop."""

import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from accelerate import Accelerator

from sumi_refiner.data.batches import load_groups, training_draws
from sumi_refiner.data.splits import Data
from sumi_refiner.evaluation.methods import Method
from sumi_refiner.evaluation.provenance import Provenance, among, provenance_of
from sumi_refiner.evaluation.scoring import score_method
from sumi_refiner.evaluation.selection import Selection, limited, unseen_rows
from sumi_refiner.io.folders import some
from sumi_refiner.training.learner import Learner, start_accelerator
from sumi_refiner.training.monitor import Monitor
from sumi_refiner.training.plan import make_model, plan_run
from sumi_refiner.training.run import Progress, Run
from sumi_refiner.training.settings import Settings
from sumi_refiner.training.trainees import is_patched, trainee_for

# fp16 skips a dozen steps or so while it finds its loss scale.
MOST_SKIPPED_IN_A_ROW = 20


def train(
    data: str | os.PathLike[str] | Data,
    run: str | os.PathLike[str],
    *,
    preset: str | None = None,
    model: torch.nn.Module | None = None,
    resume: bool = False,
    progress: bool = False,
    clock: Callable[[], float] = time.monotonic,
    **settings: Any,
) -> Progress:
    """Train on `data`, and leave the best model in the folder `run`.

    Args:
        data: a path, or what `open_data` returned, which is then used as it was opened.
        preset: by default "refiner" for a refiner or a patched host, else the benchmark's own, and
            "finetune" for own data.
        model: trained in place, instead of the preset's, and to be given again to resume. It is a network
            like `SUMICompletion`, a patched host, a refiner whose samples carry predictions, or any module
            that maps scans to clouds, which learns by its `get_loss(output, target)` or else by CD-L1.
        resume: continue `run` with its saved settings, or start it if there is none yet.
        progress: show a progress bar and a line for each validation.
        clock: what `max_seconds` is measured by, such as `time.process_time` on a busy machine.
        settings: fields of `Settings`, which override the preset's.
    """
    folder = Run(run)
    earlier = folder.record() if resume else None
    if earlier is None:
        folder.check_free()
    else:
        folder.check_resumable()
    if "host_rate_share" in settings and not is_patched(model):
        raise ValueError("host_rate_share applies only to a patched host")
    if model is not None:
        if settings.get("start_from") or settings.get("model_args"):
            raise ValueError("start_from and model_args do not apply to a model that is passed in")
        settings["start_from"] = None
    accelerator = start_accelerator()
    if earlier is None and (is_patched(model) or (isinstance(data, Data) and data.val.has_predictions)):
        preset = preset or "refiner"
    record, data = plan_run(data, earlier, preset, settings)
    if record.settings.batch_size % accelerator.num_processes:
        raise ValueError(
            f"batch_size {record.settings.batch_size} is for all processes together, "
            f"so it must be a multiple of their number, {accelerator.num_processes}"
        )
    model = make_model(record.settings, data, folder) if model is None else model
    learner = Learner(trainee_for(model, data.val.has_predictions), record.settings, accelerator)
    provenance = _provenance(model, data, folder)
    held_out = unseen_rows(data.val, [provenance])
    usable = held_out or range(len(data.val))  # Something has to choose the best model.
    rows = [usable[place] for place in limited(len(usable), record.settings.val_samples)]
    loop = _Loop(learner, data, Selection(data.val, rows, "val"), folder, record.settings, accelerator)
    accelerator.wait_for_everyone()  # Every process has seen the folder as it was.

    with ExitStack() as stack:
        if accelerator.is_main_process:
            stack.enter_context(folder.claimed())
            if earlier is None:
                folder.check_free()  # Another run may have finished there while this one waited.
        loop.restore()
        learner.trainee.trains_in(folder.last.absolute())
        if accelerator.is_main_process:
            folder.write_record(record)
            provenance.write(folder.folder)
            provenance.write(folder.last)
            if not folder.checkpoint.exists():
                folder.write_checkpoint(learner.state(), loop.progress)
            monitor = Monitor(folder.logs, loop.progress.step, loop.steps, progress)
            loop.monitor = stack.enter_context(closing(monitor))
            start = record.settings.start_from
            monitor.say(
                f"{data.protocol.name}: {len(data.train):,} samples, and {len(usable):,} to validate on. "
                f"Preset {record.preset}{f', starting from {start!r}' if start else ''}; "
                f"{accelerator.num_processes} x {accelerator.device.type}"
            )
            if not held_out:
                warnings.warn(
                    "the model trains, or has trained, on every validation shape, so the validation scores "
                    "are not held-out scores",
                    stacklevel=2,
                )
        stack.enter_context(_denormals_flushed())
        loop.run(clock)
    accelerator.wait_for_everyone()
    return loop.progress


def _provenance(model: torch.nn.Module, data: Data, folder: Run) -> Provenance:
    """The shapes that the run's model will have learned from: those of `data`, and any before them."""
    before = Provenance.read(folder.folder)
    provenance = Provenance.of_data(data, provenance_of(model, None) if before is None else [before])
    if before is not None and not all(among(provenance.validated, before.validated)):
        raise ValueError(
            f"the validation shapes of {data.path} have changed, so a new score could not be compared with "
            "the run's best; start a new run with --start-from"
        )
    return provenance


class _Loop:
    """Steps, validations and checkpoints. Only the main process has a monitor, and only it writes."""

    def __init__(
        self,
        learner: Learner,
        data: Data,
        validation: Selection,
        folder: Run,
        settings: Settings,
        accelerator: Accelerator,
    ) -> None:
        self.learner, self.data, self.validation, self.folder = learner, data, validation, folder
        self.settings, self.accelerator = settings, accelerator
        self.steps = settings.steps(len(data.train))
        self.progress = Progress()
        self.monitor: Monitor | None = None
        self.saved_at = time.monotonic()
        spare_cores = (os.cpu_count() or 1) // max(1, torch.cuda.device_count()) - 1
        usual_workers = 0 if accelerator.device.type == "cpu" else max(0, min(8, spare_cores))
        self.workers = usual_workers if settings.workers is None else settings.workers

    def restore(self) -> None:
        if self.folder.checkpoint.exists():
            tensors, progress = self.folder.read_checkpoint()
            self.progress = self.folder.with_saved_best(progress)
            self.learner.load_state(tensors)
        if self.accelerator.reduce(
            torch.tensor(self.progress.step, device=self.accelerator.device)
        ).item() != (self.progress.step * self.accelerator.num_processes):
            raise ValueError(
                f"the processes see different checkpoints; {self.folder.folder} must be shared by all"
            )
        if self.steps is not None and self.progress.step > self.steps:
            raise ValueError(f"the run is at step {self.progress.step:,}, past the {self.steps:,} asked for")

    @property
    def finished(self) -> bool:
        return self.progress.step == self.steps or self.progress.seconds >= (
            self.settings.max_seconds or math.inf
        )

    def run(self, clock: Callable[[], float]) -> None:
        settings, accelerator = self.settings, self.accelerator
        progress, split = self.progress, self.data.train
        if (settings.start_from is not None or self.learner.trainee.starts_useful) and not progress.history:
            self.validate()  # The best model is then never worse than the one it started from.
        val_every = settings.val_every or math.ceil(len(split) / settings.batch_size)
        draws = training_draws(
            len(split),
            settings.batch_size,
            settings.seed,
            range(progress.step, progress.step if self.finished else self.steps or sys.maxsize),
            accelerator.process_index,
            accelerator.num_processes,
        )
        skipped_in_a_row, step_start = 0, None
        for batches in load_groups(split, draws, self.workers, accelerator.device):
            factor = settings.rate_factor(progress.step, self.steps, progress.seconds)
            figures = self.learner.step(batches, progress.step, factor)
            # The first step loads and compiles kernels, which is not training.
            if settings.max_seconds is not None and step_start is not None:
                spent = torch.tensor(clock() - step_start, device=accelerator.device)
                progress.seconds += accelerator.reduce(spent, "mean").item()  # All must stop together.
            progress.step += 1
            progress.skipped_steps += figures is None
            skipped_in_a_row = skipped_in_a_row + 1 if figures is None else 0
            if skipped_in_a_row >= min(MOST_SKIPPED_IN_A_ROW, self.steps or math.inf):
                names = some(split.labels[draw.row].name for batch in batches for draw in batch.draws)
                raise ValueError(
                    f"the loss or its gradient was not finite for {skipped_in_a_row} steps in a row, "
                    f"last at step {progress.step:,} on {names}; none of them was applied. "
                    "Try a lower learning rate, or fp32"
                )
            if self.monitor is not None:
                rate = {"learning_rate": settings.learning_rate * factor}
                self.monitor.stepped(progress.step, rate | (figures or {}))
            if progress.step % val_every == 0 or self.finished:
                self.validate()
            elif figures is not None and time.monotonic() - self.saved_at >= settings.save_seconds:
                self.save(best=False)
            if self.finished:
                break
            step_start = clock()
        # Resumed with max_steps at the very step of its checkpoint, or with its best model gone.
        if (
            progress.best_score is None
            or not progress.history
            or progress.history[-1]["step"] != progress.step
        ):
            self.validate()

    def validate(self) -> None:
        progress, model = self.progress, self.learner.trainee.model
        with self.learner.averaged():
            batch_size = self.settings.batch_size // self.accelerator.num_processes
            scores = score_method(Method(self.validation, model), batch_size, self.workers).overall
            if self.monitor is not None:
                self.monitor.picture(progress.step, model, self.data.val, self.accelerator.device)
        score = scores[self.data.protocol.metric]
        # A run that was killed while it saved its best model comes to that very model again.
        again = (progress.step, score) == (progress.best_step, progress.best_score)
        best = progress.best_score is None or score < progress.best_score or again
        if best:
            progress.best_step, progress.best_score = progress.step, score
        progress.history.append({"step": progress.step, **scores})
        self.save(best)
        if self.monitor is not None:
            self.monitor.validated(progress.step, scores, best)

    def save(self, best: bool) -> None:
        """Write the best score, the models and then the checkpoint, so that a kill in between loses none."""
        if self.accelerator.is_main_process:
            state = self.learner.state()
            broken = [name for name, tensor in state.items() if not tensor.isfinite().all()]
            if broken:
                raise ValueError(
                    f"at step {self.progress.step:,}, {some(broken, 2)} is not finite; nothing was saved"
                )
            self.folder.write_progress(self.progress)
            with self.learner.averaged():
                if best:
                    self.learner.trainee.save(self.folder.folder)
                self.learner.trainee.save(self.folder.last)
            self.folder.write_checkpoint(state, self.progress)
        self.saved_at = time.monotonic()


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """Gradients that underflow make a CPU several times slower."""
    flushed_before = torch.tensor(1e-30).mul(1e-10).item() == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(flushed_before)
