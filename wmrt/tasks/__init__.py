"""Simulated tasks. Looking one up is cheap: its simulator's libraries load only when it is built."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points

from wmrt.errors import Error, choose, first_line
from wmrt.tasks.base import Simulator, Task

__all__ = ["Simulator", "Task", "get_task", "simulated", "task_names"]

ENTRY_POINTS = "wmrt.tasks"
_BUILT_IN = {
    "tworoom": "wmrt.tasks.tworoom:TwoRoom",
    "pusht": "wmrt.tasks.pusht:PushT",
    "reacher": "wmrt.tasks.reacher:Reacher",
    "cube": "wmrt.tasks.cube:Cube",
    "arm": "wmrt.tasks.arm:Arm",
}


def task_names() -> list[str]:
    """The built-in tasks, then those that installed packages add."""
    return list(_table())


def simulated(name: str | None) -> str | None:
    """The task that `name` means, or None for a user's own label, which has no simulator."""
    key = (name or "").strip().lower()
    return key if key in _table() else None


def get_task(name: str) -> Task:
    """The task called `name`, in any letter case."""
    entry = choose("task", name, _table())
    try:
        task = entry.load()()
    except (ImportError, AttributeError, TypeError) as error:
        raise Error(f"Cannot load the task {entry.name!r} from {entry.value}: {first_line(error)}") from error
    if not isinstance(task, Task) or task.name != entry.name.lower():
        raise Error(f"{entry.value} must be a subclass of wmrt.tasks.Task named {entry.name.lower()!r}.")
    return task


@cache
def _table() -> dict[str, EntryPoint]:
    table = {name: EntryPoint(name, home, ENTRY_POINTS) for name, home in _BUILT_IN.items()}
    for entry in entry_points(group=ENTRY_POINTS):
        table.setdefault(entry.name.lower(), entry)
    return table
