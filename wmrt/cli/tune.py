"""`wmrt tune`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from wmrt.cli.evaluate import Budget, GoalOffset, Setup, show
from wmrt.cli.options import Control, Json, Search, Seed
from wmrt.cli.output import progress


def tune(
    setup: Setup,
    search: Search,
    control: Control,
    out: Annotated[
        Path | None,
        Option(
            "--out", "-o", description="The new bundle. Default: NAME-tuned.wmrt. Its report lies beside it."
        ),
    ] = None,
    latency: Annotated[
        float | None, Option(metavar="MS", description="Take the best setting that plans within this time.")
    ] = None,
    scenarios: Annotated[
        int, Option(description="Scenarios to choose on, and three times as many to confirm on.")
    ] = 200,
    tolerance: Annotated[
        float,
        Option(description="How far below the reference's success the confirmation's interval may reach."),
    ] = 0.02,
    seed: Seed = 42,
    goal_offset: GoalOffset = None,
    budget: Budget = 50,
    overwrite: Annotated[
        bool, Option("--overwrite", description="Replace the new bundle if it exists.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a bundle with the cheapest solver setting that plans as well as a reference.

    The reference is the bundle's own setting, changed by the solver options. Every setting runs with the
    bundle's control settings, changed by --history, --replan-every and --cost, which the new one stores.
    """
    from wmrt.evaluate import tuning
    from wmrt.evaluate.episodes import Protocol

    with progress("Tuning") as advance:
        report = tuning.tune(
            setup.load(setup.engine, search, control.cost),
            out=out or setup.engine.with_name(f"{setup.engine.stem}-tuned.wmrt"),
            latency_ms=latency,
            scenarios=scenarios,
            tolerance=tolerance,
            seed=seed,
            goal_offset=goal_offset,
            protocol=Protocol(budget=budget, history=control.history, replan_every=control.replan_every),
            overwrite=overwrite,
            progress=advance,
            **setup.keywords(),
        )
    show(report, as_json, f"\nWrote {report.results['bundle']} and {report.results['report']}")
