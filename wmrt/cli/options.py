"""Options that several commands share."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from wmrt.errors import Error

if TYPE_CHECKING:
    from wmrt.runtime.planner import Planner
    from wmrt.runtime.solvers import Solver


Json = Annotated[bool, Option("--json", description="Print one JSON object on stdout.")]
Engine = Annotated[Path, Option(description="The bundle: a .wmrt or .trt file.")]
Seed = Annotated[int, Option(ge=0, description="Random seed.")]
Threads = Annotated[int | None, Option(ge=1, description="CPU threads. Default: all cores.")]
ActionTypes = Annotated[
    str | None,
    Option(
        metavar="TYPE,TYPE",
        description="position, velocity, delta or force: one for all, or one a dimension.",
    ),
]
EncoderHeads = Annotated[
    int | None,
    Option(ge=1, description="The encoder's attention heads, for imported weights with no config."),
]
PredictorHeads = Annotated[int | None, Option(ge=1, description="The predictor's attention heads, likewise.")]
CostText = Annotated[
    str | None, Option(metavar="SUM", description='Built-in costs, such as "Goal() + 0.1 * Smooth()".')
]


@dataclass
class Sizes:
    samples: Annotated[int | None, Option(description="Candidates an iteration.")] = None
    iterations: Annotated[int | None, Option(description="Search iterations a plan.")] = None
    elites: Annotated[int | None, Option(description="Candidates that the next iteration is fitted to.")] = (
        None
    )
    horizon: Annotated[int | None, Option(description="Action blocks a plan.")] = None
    proposal: Annotated[
        bool | None,
        Option(
            "--proposal/--no-proposal", description="Start from the bundle's proposal. Default: the solver's."
        ),
    ] = None

    def make(self, name: str | None, own: "Solver | None") -> "Solver":
        from wmrt.runtime.solvers import make_solver

        return make_solver(name, own, **{each.name: getattr(self, each.name) for each in fields(Sizes)})


@dataclass
class Search(Sizes):
    solver: Annotated[
        str | None,
        Option(description="cem, icem, mppi, swm-cem, swm-icem or adam. Default: the bundle's own."),
    ] = None


@dataclass
class Control:
    history: Annotated[
        int | None, Option(description="Frames that the planner sees, up to the model's window.")
    ] = None
    replan_every: Annotated[
        int | None, Option(metavar="STEPS", description="Steps to execute of each plan.")
    ] = None
    cost: CostText = None


@dataclass
class Runtime:
    backend: Annotated[
        str | None,
        Option(description="tensorrt, triton, torch, onnx-cuda or cpu. Default: the first that works."),
    ] = None
    precision: Annotated[str | None, Option(description="fp32, fp16 or int8. Default: the bundle's own.")] = (
        None
    )
    threads: Threads = None

    def load(self, engine: Path, search: Search | None = None, cost: str | None = None) -> "Planner":
        from wmrt.runtime.bundle import Bundle
        from wmrt.runtime.planner import Planner

        bundle = Bundle.load(engine)
        solver = search.make(search.solver, bundle.solver) if search else None
        return Planner(bundle, solver, self.backend, self.threads, self.precision, cost)


def numbers[T](option: str, text: str | None, kind: Callable[[str], T]) -> list[T] | None:
    """An option's values, with commas or spaces between them."""
    try:
        return (
            None if text is None else [kind(each) for each in text.strip("[()] ").replace(",", " ").split()]
        )
    except ValueError as error:
        what = "whole numbers such as 7,42,101" if kind is int else "numbers such as -1,0.5"
        raise Error(f"{option} takes {what}; got {text!r}.") from error
