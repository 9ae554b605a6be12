"""The training loop: steps, logs and checkpoints, and stopping without losing work."""

import logging
import math
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import torch

from wmrt import signals
from wmrt.errors import Error
from wmrt.files import atomic
from wmrt.model.checkpoint import Checkpoint, load_weights
from wmrt.spec import Health
from wmrt.train.allocator import keeping_memory
from wmrt.train.data import TrainingData
from wmrt.train.init import load_into
from wmrt.train.logs import Log
from wmrt.train.objective import Objective
from wmrt.train.parallel import anywhere, rank
from wmrt.train.recipe import Recipe
from wmrt.train.step import TrainStep, learning_rate
from wmrt.train.validator import Validator, collapse_warning

log = logging.getLogger(__name__)

CHECKPOINT = "ckpt.pt"
HEALTHY = "ckpt-healthy.pt"  # the last before a collapse
RECORD = "train-log"  # the folder of logs, curves and the resolved recipe
_SAVE_SECONDS = 600  # slow steps are saved this often, whatever `save_every` says
_SETTLING_STEPS = 200  # a fresh model's latent is narrow, and that is no collapse

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Result:
    checkpoint: Path
    steps: int
    seconds: float
    metrics: dict[str, float]  # the last logged value of each
    collapsed: bool = False


class Loop:
    """One run in the folder `out`. Every process runs it, and the first alone writes."""

    def __init__(
        self, recipe: Recipe, training_data: TrainingData, device: torch.device, out: Path, sources: list[str]
    ) -> None:
        assert recipe.steps is not None
        self._recipe, self._training_data, self._out, self._sources = recipe, training_data, out, sources
        self._steps, self._step, self._path = recipe.steps, 0, out / CHECKPOINT
        self._train_step = TrainStep(Objective(recipe, training_data.sizes), recipe, device)
        self._validator = Validator(self._train_step, training_data)
        self._saved_step, self._health = 0, Health(collapsed=False)
        self._saved_health: Health | None = None

    def restore(self, checkpoint: Checkpoint) -> None:
        """Training never reads BatchNorm's running statistics, so the exported weights are all it needs."""
        state, objective = checkpoint.training, self._train_step.objective
        assert state is not None
        objective.model.load_state_dict(checkpoint.model.state_dict())
        load_weights(objective.terms, state["heads"], self._path)
        self._train_step.load_optimiser_state(state["optimiser"])
        self._step = self._saved_step = state["step"]
        self._saved_health = checkpoint.spec.health
        self._health = checkpoint.spec.health or self._health

    def start_from(self, checkpoint: Checkpoint) -> None:
        load_into(self._train_step.objective, checkpoint)

    def run(self, progress: Progress | None) -> Result:
        began, record = time.monotonic(), None
        with signals.deferred() as caught, keeping_memory(), ExitStack() as stack:
            if rank() == 0:
                record = stack.enter_context(closing(Log(self._out / RECORD, self._step)))
            for values in self._stretches(caught, progress if record else None):
                if record:
                    record.write(self._step, values)
            if record and self._step < self._steps:
                log.warning(
                    "Stopped at step %d and saved %s. Continue with --resume.", self._step, self._path
                )
            elif record and record.records:
                record.plot()
        if self._step < self._steps:  # the signal went to another process, or its handler returned
            raise KeyboardInterrupt
        lines = record.records if record else []
        metrics = {name: value for line in lines for name, value in line.items() if "/" in name}
        return Result(self._path, self._steps, time.monotonic() - began, metrics, self._health.collapsed)

    def _stretches(self, caught: list[int], progress: Progress | None) -> Iterator[dict[str, float]]:
        """Train, and yield what is to be logged after each stretch of steps."""
        recipe, train_step, steps = self._recipe, self._train_step, range(self._step, self._steps)
        saved_at = logged_at = time.monotonic()
        logged_step = self._step
        for inputs in self._training_data.inputs(
            self._training_data.training, train_step.objective, recipe.seed, steps
        ):
            train_step(self._step, inputs)
            rate = learning_rate(recipe.optimiser, self._step, self._steps)
            self._step += 1
            if progress:
                progress(self._step, self._steps)
            stop, overdue = anywhere(bool(caught), time.monotonic() - saved_at > _SAVE_SECONDS)
            judged = self._step % recipe.run.save_every == 0 or self._step == self._steps
            if not (judged or stop or overdue or self._step % recipe.run.log_every == 0):
                continue
            values = self._finite({f"train/{name}": mean for name, mean in train_step.drain().items()})
            values["run/learning_rate"] = rate
            values["run/steps_per_second"] = (self._step - logged_step) / (time.monotonic() - logged_at)
            if judged or stop or overdue:
                self._validator.refresh()
                measured = self._validate()  # whatever is saved has its health measured
                yield values | (measured if judged else {})
                self._save()
                saved_at = time.monotonic()
            else:
                yield values
            if stop:
                return
            logged_at, logged_step = time.monotonic(), self._step

    def _finite(self, values: dict[str, float]) -> dict[str, float]:
        faulty = [name for name, value in values.items() if not math.isfinite(value)]
        if faulty:
            kept = (
                f"{self._path} is intact, at step {self._saved_step}"
                if self._saved_step
                else "Nothing was saved"
            )
            raise Error(
                f"Training diverged: {faulty[0]} is not finite by step {self._step}. {kept}. "
                "Start a run with a lower optimiser.learning_rate."
            )
        return values

    def _validate(self) -> dict[str, float]:
        values = self._finite(self._validator.measure())
        monitors = {name.removeprefix("latent/"): value for name, value in values.items()}
        warning = collapse_warning(monitors, self._recipe.model.latent_dim)
        self._health = Health(
            collapsed=bool(warning) and self._step >= _SETTLING_STEPS,
            variance=monitors["variance"],
            effective_rank=monitors["effective_rank"],
        )
        if self._health.collapsed and rank() == 0:
            log.warning("Step %d: %s", self._step, warning)
        return values

    def _save(self) -> None:
        copy = self._validator.copy
        self._finite(
            {"a weight": torch.stack([x.float().sum() for x in copy.state_dict().values()]).sum().item()}
        )
        if rank() == 0:
            state = {
                "recipe": self._recipe.model_dump(),
                "data": self._sources,
                "step": self._step,
                "heads": copy.terms.state_dict(),
                "optimiser": self._train_step.optimiser_state(),
            }
            if self._health.collapsed and self._saved_health and not self._saved_health.collapsed:
                with atomic(self._out / HEALTHY) as temporary:
                    shutil.copyfile(self._path, temporary)
                log.warning("Step %d is kept as %s.", self._saved_step, self._out / HEALTHY)
            spec = self._training_data.spec.model_copy(update={"health": self._health})
            Checkpoint(spec, copy.model, state).save(self._path)
        self._saved_step, self._saved_health = self._step, self._health
