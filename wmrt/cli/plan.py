"""`wmrt plan`."""

import logging
import re
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

from typer import Option

from wmrt.cli import options
from wmrt.cli.output import emit, table
from wmrt.errors import Error
from wmrt.files import check_writable, expand

SHIPPED = Path(__file__).parents[1] / "tworoom.wmrt"

log = logging.getLogger(__name__)


def _observation(option: str, given: list[str]) -> Any:
    """A bare image's path, or NAME=VALUE for each input: an image's path, or numbers."""
    from wmrt.images import read_image

    if len(given) == 1 and ("=" not in given[0] or expand(given[0]).is_file()):
        return read_image(given[0])
    inputs: dict[str, Any] = {}
    for name, _, value in (each.partition("=") for each in given):
        if not value or name in inputs:
            raise Error(f"Give {option} once, or once for each input as NAME=VALUE; got {name!r}.")
        is_numbers = re.fullmatch(r"[-+\d.,eE\s\[\]()]+", value)
        inputs[name] = options.numbers(option, value, float) if is_numbers else read_image(value)
    return inputs


def plan(
    search: options.Search,
    runtime: options.Runtime,
    engine: Annotated[
        Path | None,
        Option(description="A .wmrt or .trt file. Default: the TwoRoom model that comes with wmrt."),
    ] = None,
    obs: Annotated[
        list[str] | None,
        Option(description="An image of the present, or NAME=FILE or NAME=X,Y for each input."),
    ] = None,
    goal: Annotated[list[str] | None, Option(description="The goal, likewise.")] = None,
    episodes: Annotated[int, Option(ge=1, le=64, description="With no images: episodes to run.")] = 4,
    out: Annotated[
        Path | None, Option("--out", "-o", description="With no images: the animation. Default: plan.gif.")
    ] = None,
    cost: options.CostText = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Plan from one image to another, or run a few episodes in the model's task."""
    from wmrt.kernels.card import find_card

    if (obs is None) != (goal is None):
        raise Error("Pass --obs and --goal together, or neither to run episodes in the model's task.")
    if obs and engine is None:
        raise Error("Name the model that should read these images: --engine model.wmrt")
    if obs and out:
        raise Error("--out names the animation of episodes. To save a plan, use --json > plan.json.")
    out = out or Path("plan.gif")
    if out.suffix.lower() != ".gif":
        raise Error(f"The animation is a GIF, so --out must end in .gif; got {out}.")
    if not obs:
        check_writable(out)
    images = [_observation("--obs", obs), _observation("--goal", goal)] if obs and goal else []
    if engine is None and runtime.backend is None:
        runtime.backend = "cpu"
        if card := find_card():
            log.info("This model plans sooner than the %s starts. To use it, pass --backend.", card.name)
    planner = runtime.load(engine or SHIPPED, search, cost)
    settings = planner.solver
    how = {
        "engine": engine or SHIPPED,
        "solver": settings.settings(),
        "backend": planner.backend,
        "precision": planner.precision,
    }
    summary = f"{settings} on {planner.backend} in {planner.precision}"

    if not images:
        from wmrt.tools.plan import play

        played = play(planner, out, episodes, seed)
        outcome = f"{played['successes']} of {played['episodes']} {played['task']} episodes reached the goal"
        model = f"Model: {engine or 'the one that comes with wmrt. Name your own with --engine.'}"
        emit(played | how, json, model, f"{outcome}, with {summary}.", f"Animation: {played['animation']}")
        return

    planner.prepare()
    start = perf_counter()
    found = planner.plan(images[0], images[1], seed)
    seconds = perf_counter() - start
    result = {"actions": found.actions.tolist(), "cost": found.cost, "seconds": seconds, **how}
    if json:  # drawing the table takes longer than a small plan
        emit(result, json)
        return
    columns = ["step", *(f"action {index}" for index in range(planner.spec.actions.dim))]
    rows = ([step, *(f"{value:+.4f}" for value in action)] for step, action in enumerate(found.actions))
    emit(
        result,
        json,
        table(columns, rows),
        f"Cost {found.cost:.4g}, in {seconds * 1000:.1f} ms with {summary}.",
    )
