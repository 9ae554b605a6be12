"""Checks that every kind of training makes before it starts."""

from pathlib import Path

from wmrt.data import Dataset
from wmrt.errors import Error
from wmrt.tasks import get_task, simulated
from wmrt.train.loop import CHECKPOINT


def refuse_overwrite(out: Path, hint: str = "") -> None:
    if (out / CHECKPOINT).exists():
        raise Error(f"{out / CHECKPOINT} exists, and is never overwritten. Name another --out folder{hint}.")
    if out.exists() and not out.is_dir():
        raise Error(f"--out names the folder for {CHECKPOINT}, and {out} is a file.")


def task_of(dataset: Dataset, task: str | None) -> str | None:
    """The task that was named, or else the one that the dataset records. They must agree."""
    recorded = simulated(dataset.task)
    if not task or (not recorded and task.lower() == (dataset.task or "").lower()):  # the user's own label
        return recorded
    if recorded not in (None, task := get_task(task).name):
        raise Error(f"{dataset.path} holds {recorded} episodes, not {task}.")
    return task
