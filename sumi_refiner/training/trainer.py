"""The training loop."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from accelerate import Accelerator

from sumi_refiner.data.batches import load_batches, training_draws
from sumi_refiner.data.splits import Data
from sumi_refiner.io.folders import some
from sumi_refiner.training.evaluation import evaluate
from sumi_refiner.training.learner import Learner, start_accelerator
from sumi_refiner.training.monitor import Monitor
from sumi_refiner.training.plan import make_model, plan_run
from sumi_refiner.training.run import Progress, Run
from sumi_refiner.training.settings import Settings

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
    **settings: Any,
) -> Progress:
    """Train on `data`, and leave the best model in the folder `run`, for `SUMICompletion.from_pretrained`.

    Args:
        data: a path, or what `open_data` returned, which is then used as it was opened.
        preset: by default the benchmark's own, and "finetune" for own data.
        model: trained in place, instead of the preset's. It needs the `forward`, `loss` and `save_pretrained`
            of `SUMICompletion`, and has to be given again to resume.
        resume: continue `run` with its saved settings, or start it if there is none yet.
        progress: show a progress bar and a line for each validation.
        settings: fields of `Settings`, which override the preset's.
    """
    folder = Run(run)
    earlier = folder.record() if resume else None
    if earlier is None:
        folder.check_free()
    if model is not None:
        if settings.get("start_from") or settings.get("model_args"):
            raise ValueError("start_from and model_args do not apply to a model that is passed in")
        settings["start_from"] = None
    accelerator = start_accelerator()
    record, data = plan_run(data, earlier, preset, settings)
    if record.settings.batch_size % accelerator.num_processes:
        raise ValueError(
            f"batch_size {record.settings.batch_size} is for all processes together, "
            f"so it must be a multiple of their number, {accelerator.num_processes}"
        )
    model = make_model(record.settings, data, folder) if model is None else model
    loop = _Loop(Learner(model, record.settings, accelerator), data, folder, record.settings, accelerator)
    accelerator.wait_for_everyone()  # Every process has seen the folder as it was.

    with ExitStack() as stack:
        if accelerator.is_main_process:
            stack.enter_context(folder.claimed())
            if earlier is None:
                folder.check_free()  # Another run may have finished there while this one waited.
        loop.restore()
        if accelerator.is_main_process:
            folder.write_record(record)
            monitor = Monitor(folder.logs, loop.progress.step, loop.steps, progress)
            loop.monitor = stack.enter_context(closing(monitor))
            start = record.settings.start_from
            monitor.say(
                f"{data.protocol.name}: {len(data.train):,} samples, and {len(data.val):,} to validate on. "
                f"Preset {record.preset}{f', starting from {start!r}' if start else ''}; "
                f"{accelerator.num_processes} x {accelerator.device.type}"
            )
        stack.enter_context(_denormals_flushed())
        loop.run()
    accelerator.wait_for_everyone()
    return loop.progress


class _Loop:
    """Steps, validations and checkpoints. Only the main process has a monitor, and only it writes."""

    def __init__(
        self, learner: Learner, data: Data, folder: Run, settings: Settings, accelerator: Accelerator
    ) -> None:
        self.learner, self.data, self.folder = learner, data, folder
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
            tensors, self.progress = self.folder.read_checkpoint()
            self.learner.load_state(tensors)
        if self.accelerator.reduce(
            torch.tensor(self.progress.step, device=self.accelerator.device)
        ).item() != (self.progress.step * self.accelerator.num_processes):
            raise ValueError(
                f"the processes see different checkpoints; {self.folder.folder} must be shared by all"
            )
        if self.progress.step > self.steps:
            raise ValueError(f"the run is at step {self.progress.step:,}, past the {self.steps:,} asked for")

    def run(self) -> None:
        settings, accelerator, progress, split = (
            self.settings,
            self.accelerator,
            self.progress,
            self.data.train,
        )
        if settings.start_from is not None and not progress.history:
            self.validate()  # The best model is then never worse than the one it started from.
        val_every = settings.val_every or math.ceil(len(split) / settings.batch_size)
        draws = training_draws(
            len(split),
            settings.batch_size,
            settings.seed,
            range(progress.step, self.steps),
            accelerator.process_index,
            accelerator.num_processes,
        )
        skipped_in_a_row = 0
        for batch in load_batches(split, draws, self.workers, accelerator.device):
            factor = settings.rate_factor(progress.step, self.steps)
            figures = self.learner.step(batch, progress.step, factor)
            progress.step += 1
            progress.skipped_steps += figures is None
            skipped_in_a_row = skipped_in_a_row + 1 if figures is None else 0
            if skipped_in_a_row >= min(MOST_SKIPPED_IN_A_ROW, self.steps):
                names = some(split.labels[draw.row].name for draw in batch.draws)
                raise ValueError(
                    f"the loss or its gradient was not finite for {skipped_in_a_row} steps in a row, "
                    f"last at step {progress.step:,} on {names}; none of them was applied. "
                    "Try a lower learning rate, or fp32"
                )
            if self.monitor is not None:
                rate = {"learning_rate": settings.learning_rate * factor}
                self.monitor.stepped(progress.step, rate | (figures or {}))
            if progress.step % val_every == 0 or progress.step == self.steps:
                self.validate()
            elif figures is not None and time.monotonic() - self.saved_at >= settings.save_seconds:
                self.save(best=False)
        if not progress.history or progress.history[-1]["step"] != progress.step:
            self.validate()  # Resumed with max_steps at the very step of its checkpoint.

    def validate(self) -> None:
        progress, model = self.progress, self.learner.result
        scores = evaluate(
            model,
            self.data.val,
            batch_size=self.settings.batch_size // self.accelerator.num_processes,
            workers=self.workers,
            limit=self.settings.val_samples,
        ).overall
        score = scores[self.data.protocol.metric]
        best = progress.best_score is None or score < progress.best_score
        if best:
            progress.best_step, progress.best_score = progress.step, score
        progress.history.append({"step": progress.step, **scores})
        self.save(best)
        if self.monitor is not None:
            self.monitor.validated(progress.step, scores, best)
            self.monitor.picture(progress.step, model, self.data.val, self.accelerator.device)

    def save(self, best: bool) -> None:
        """Write the models before the checkpoint: killed in between, a resumed run writes them again."""
        if self.accelerator.is_main_process:
            state = self.learner.state()
            broken = [name for name, tensor in state.items() if not tensor.isfinite().all()]
            if broken:
                raise ValueError(
                    f"at step {self.progress.step:,}, {some(broken, 2)} is not finite; nothing was saved"
                )
            if best:
                self.learner.result.save_pretrained(self.folder.folder)
            self.learner.result.save_pretrained(self.folder.last)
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
