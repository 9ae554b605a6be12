"""`wmrt eval`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from wmrt.cli.command import Commands
from wmrt.cli.options import Control, Engine, Json, Runtime, Search, Seed, numbers
from wmrt.cli.output import emit, progress, table
from wmrt.errors import Error
from wmrt.files import expand

if TYPE_CHECKING:
    from wmrt.evaluate.report import Report
    from wmrt.runtime.planner import Planner

evaluate = Commands(
    name="eval",
    description="Measure a model: in a simulator, or from recordings alone.",
    no_args_is_help=True,
)

Data = Annotated[
    list[str] | None,
    Option(description="A dataset or Hugging Face id. May be repeated. Default: a collected set."),
]
TaskName = Annotated[
    str | None, Option("--task", description="Needed if neither the model nor the data names it.")
]
Count = Annotated[
    str,
    Option(
        "--scenarios", metavar="N|FILE", description="Scenarios for each seed, or a saved scenarios.json."
    ),
]
AllowTrained = Annotated[
    bool, Option("--allow-trained", description="Also use episodes that the model has met.")
]
GoalOffset = Annotated[int | None, Option(description="Steps from the start to the goal. Default: 25.")]
Deployed = Annotated[
    bool,
    Option("--deployed", description="Run as a controller does, with the bundle's own control settings."),
]
Budget = Annotated[int, Option(description="Simulator steps an episode.")]


@dataclass
class Setup(Runtime):
    """Which model is measured on what data, and where."""

    engine: Engine = Path("model.wmrt")
    data: Data = None
    task: TaskName = None
    check_render: Annotated[
        bool, Option(description="Stop if the model, data and simulator show different pictures.")
    ] = True
    allow_trained: AllowTrained = False
    workers: Annotated[
        int | None, Option(description="Local processes. Default: one a core, for large CPU runs.")
    ] = None
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", description="Run on this Dask scheduler's workers.")
    ] = None

    def keywords(self, batch: int | None = None) -> dict[str, Any]:
        from wmrt.evaluate.crew import Crew

        crew = Crew(workers=self.workers, cluster=self.cluster, threads=self.threads, batch=batch)
        return {x: getattr(self, x) for x in ("data", "task", "check_render", "allow_trained")} | {
            "crew": crew
        }


@dataclass
class Output:
    out: Annotated[
        Path | None, Option(description="A folder for results.json, episodes.csv and report.html.")
    ] = None
    overwrite: Annotated[bool, Option("--overwrite", description="Replace other results in --out.")] = False
    as_json: Json = False

    def show(self, report: "Report") -> None:
        show(report, self.as_json, *([f"\nReport: {expand(self.out) / 'report.html'}"] if self.out else []))


@dataclass
class Measure(Output, Setup):
    seeds: Annotated[
        str | None, Option(metavar="7,42,101", description="Seeds that draw the scenarios. Default: --seed.")
    ] = None
    seed: Annotated[int | None, Option(ge=0, description="Random seed. Default: 42, or each of --seeds.")] = (
        None
    )

    def run(
        self,
        function: Callable[..., "Report"],
        scenarios: str,
        planner: "Planner | None" = None,
        batch: int | None = None,
        **settings: Any,
    ) -> None:
        try:
            source: int | Path = int(scenarios)
        except ValueError:
            source = Path(scenarios)
        seeds = numbers("--seeds", self.seeds, int)
        if seeds is None and self.seed is not None and isinstance(source, int):
            seeds = [self.seed]
        planner = planner or self.load(self.engine)
        settings |= self.keywords(batch) | {"out": self.out, "overwrite": self.overwrite}
        with progress("Evaluating") as advance:
            report = function(planner, scenarios=source, seeds=seeds, progress=advance, **settings)
        self.show(report)


def show(report: "Report", as_json: bool, *more: str) -> None:
    """Print a report's notes and tables, or its results as JSON."""
    tables = (
        [] if as_json else [f"\n{each.title}\n{table(each.columns, each.rows)}" for each in report.tables]
    )
    emit(report.results, as_json, report.title, *report.notes, *tables, *more)


def show_made(report: "Report", as_json: bool) -> None:
    """Likewise, with the files that a fit or a demo has left."""
    made = report.results
    files = f"\nWrote {made['checkpoint']} and {made['bundle']}, in {made['seconds']:.0f} s."
    show(report, as_json, files, f"Report, with animations: {made['report']}")


@evaluate.command()
def success(
    measure: Measure,
    search: Search,
    control: Control,
    deployed: Deployed = False,
    scenarios: Count = "100",
    goal_offset: GoalOffset = None,
    goals: Annotated[
        str | None, Option(metavar="later|any", description="`any` takes each goal from another episode.")
    ] = None,
    budget: Budget = 50,
    baselines: Annotated[
        bool, Option(description="Also run random, zero, replayed and retrieved actions.")
    ] = True,
    final: Annotated[
        bool,
        Option(description="Also judge the final step. Without it, a solved episode needs no more plans."),
    ] = True,
    batch: Annotated[int | None, Option(description="Scenarios that are planned together.")] = None,
) -> None:
    """Plan in the simulator, and count the goals reached, with and without no-ops.

    By default it keeps the published protocol: one frame, whole plans, and the distance to the goal.
    """
    from wmrt.evaluate.episodes import Protocol
    from wmrt.evaluate.success import evaluate_success

    loop = asdict(control)
    planner = measure.load(measure.engine, search, loop.pop("cost"))
    protocol = Protocol(budget=budget, seed=measure.seed, final=final, deployed=deployed, **loop)
    measure.run(
        evaluate_success,
        scenarios,
        planner,
        batch,
        goal_offset=goal_offset,
        goals=goals,
        protocol=protocol,
        baselines=baselines,
    )


@evaluate.command()
def robustness(
    measure: Measure,
    search: Search,
    control: Control,
    deployed: Deployed = False,
    scenarios: Count = "100",
    goal_offset: GoalOffset = None,
    budget: Budget = 50,
) -> None:
    """Success as light, colour, noise, occlusion, the camera and the task's factors of variation change."""
    from wmrt.evaluate.episodes import Protocol
    from wmrt.evaluate.robustness import evaluate_robustness

    loop = asdict(control)
    planner = measure.load(measure.engine, search, loop.pop("cost"))
    protocol = Protocol(budget=budget, seed=measure.seed, deployed=deployed, **loop)
    measure.run(evaluate_robustness, scenarios, planner, goal_offset=goal_offset, protocol=protocol)


@evaluate.command()
def offline(
    data: Annotated[list[str], Option(description="Recordings with episodes that the model has not met.")],
    runtime: Runtime,
    search: Search,
    output: Output,
    engine: Engine = Path("model.wmrt"),
    stretches: Annotated[
        int | None, Option(description="Stretches to measure on. Default: 512, or 64 if slow.")
    ] = None,
    seed: Seed = 0,
    allow_trained: AllowTrained = False,
    save_verdict: Annotated[
        bool, Option("--save-verdict", description="Store the verdict in the bundle, as `wmrt fit` does.")
    ] = False,
) -> None:
    """Judge a model from held-out recordings alone, and show what it imagines."""
    from wmrt.evaluate.offline import evaluate_offline, get_verdict
    from wmrt.runtime.bundle import store_verdict

    if save_verdict and allow_trained:
        raise Error("--save-verdict needs held-out episodes, so it cannot be combined with --allow-trained.")

    options: dict[str, Any] = {"stretches": stretches, "seed": seed, "allow_trained": allow_trained}
    options |= {"out": output.out, "overwrite": output.overwrite}
    with progress("Checking") as advance:
        report = evaluate_offline(runtime.load(engine, search), data, progress=advance, **options)
    if save_verdict:
        store_verdict(engine, get_verdict(report))
    output.show(report)


@evaluate.command()
def noops(
    output: Output,
    data: Data = None,
    task: TaskName = None,
    goal_offset: Annotated[int, Option(description="Steps from the start to the goal.")] = 25,
) -> None:
    """Count the starts that are already at their goal. Needs no model."""
    from wmrt.evaluate.noops import evaluate_noops

    output.show(
        evaluate_noops(data, task=task, goal_offset=goal_offset, out=output.out, overwrite=output.overwrite)
    )


@evaluate.command()
def ranking(
    measure: Measure,
    scenarios: Count = "200",
    goal_offset: GoalOffset = None,
    candidates: Annotated[int, Option("--candidates", "--samples", description="Sequences a scenario.")] = 64,
    score_unclipped: Annotated[
        bool,
        Option(
            "--score-unclipped", description="Score actions before they are clipped, as TDV-LeWM's code does."
        ),
    ] = False,
) -> None:
    """Correlate the latent cost of random action sequences with where they really lead."""
    from wmrt.evaluate.ranking import evaluate_ranking

    measure.run(
        evaluate_ranking,
        scenarios,
        goal_offset=goal_offset,
        candidates=candidates,
        score_unclipped=score_unclipped,
    )


@evaluate.command()
def collapse(measure: Measure, scenarios: Count = "1000") -> None:
    """Give PhyLatent's invariance, identifiability and counterfactual failures."""
    from wmrt.evaluate.collapse import evaluate_collapse

    measure.run(evaluate_collapse, scenarios)


@evaluate.command()
def geometry(
    measure: Measure,
    scenarios: Count = "2000",
    spacing: Annotated[
        int, Option(ge=1, metavar="STEPS", description="Steps between the compared frames.")
    ] = 1,
) -> None:
    """Give the straightness of latent paths, and the collapse monitors."""
    from wmrt.evaluate.geometry import evaluate_geometry

    measure.run(evaluate_geometry, scenarios, spacing=spacing)
