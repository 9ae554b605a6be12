"""`wmrt demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from wmrt.cli.evaluate import show_made
from wmrt.cli.options import Json, Seed, Threads
from wmrt.cli.output import progress


def demo(
    task: Annotated[str, Option(description="tworoom, pusht, reacher, cube or arm.")] = "tworoom",
    out: Annotated[Path, Option(metavar="DIR", description="The folder for all that it makes.")] = Path(
        "demo"
    ),
    episodes: Annotated[
        int | None, Option(ge=20, description="Episodes to collect. Default: the task's.")
    ] = None,
    steps: Annotated[int | None, Option(ge=1, description="Optimiser steps of each stage, at most.")] = None,
    scenarios: Annotated[int, Option(ge=1, description="Scenarios, from episodes collected apart.")] = 200,
    seed: Seed = 0,
    resume: Annotated[
        bool, Option("--resume", description="Keep what an earlier demo in --out has trained.")
    ] = False,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Collect, fit and evaluate on a simulated task, in a few minutes."""
    from wmrt.tools.demo import demo as job

    show_made(job(out, episodes, steps, scenarios, seed, resume, threads, progress, task), as_json)
