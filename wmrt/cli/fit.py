"""`wmrt fit`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from wmrt.cli.evaluate import show_made
from wmrt.cli.options import ActionTypes, Json, Threads
from wmrt.cli.output import progress
from wmrt.cli.train import Assignments, Init, Inputs, StateColumn


def fit(
    data: Annotated[
        list[str], Option(metavar="PATH", description="Recordings, or a Hugging Face id. May be repeated.")
    ],
    out: Annotated[
        Path, Option(metavar="DIR", description="The folder for ckpt.pt, model.wmrt and report.html.")
    ],
    inputs: Inputs = None,
    state_column: StateColumn = None,
    action_types: ActionTypes = None,
    init: Init = None,
    method: Annotated[
        str | None,
        Option(description="lewm, tdv or phylatent. Default: phylatent with a state, and else lewm."),
    ] = None,
    preset: Annotated[
        str | None, Option(description="compact, small or paper. Default: by the hardware.")
    ] = None,
    assignments: Assignments = None,
    steps: Annotated[int | None, Option(ge=1, description="Optimiser steps of each stage, at most.")] = None,
    seed: Annotated[int | None, Option(ge=0, description="Random seed. Default: 0.")] = None,
    resume: Annotated[
        bool, Option("--resume", description="Keep what an earlier fit in --out has trained.")
    ] = False,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """From recordings to a checked bundle: train, fit every planning head, export, and give a verdict."""
    from wmrt.tools.fit import fit as job
    from wmrt.train.recipe import parse_settings

    report = job(
        data,
        out,
        inputs=inputs,
        state_column=state_column,
        action_types=action_types,
        init=init,
        method=method,
        preset=preset,
        settings=parse_settings(assignments or []),
        steps=steps,
        seed=seed,
        resume=resume,
        threads=threads,
        progress=progress,
    )
    show_made(report, as_json)
