"""What commands print: results on stdout, and progress and errors on stderr."""

import json
import sys
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import contextmanager
from typing import Any


def emit(result: Mapping[str, Any], as_json: bool, *lines: str) -> None:
    """Print `result` as one JSON object, or else `lines`."""
    print(json.dumps(result, default=str, allow_nan=False) if as_json else "\n".join(lines))


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A terminal table. Cells stay text: no markup in them is interpreted."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    grid = Table(*(Column(name, overflow="fold") for name in columns), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        grid.add_row(*map(str, row))
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 160)
    with console.capture() as captured:
        console.print(grid)
    return "\n".join(line.rstrip() for line in captured.get().rstrip().splitlines())


@contextmanager
def progress(label: str) -> Generator[Callable[[int, int], None]]:
    """A bar with an ETA. Yields the `progress(done, total)` callback that library functions take."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, redirect_stdout=False, refresh_per_second=2) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
