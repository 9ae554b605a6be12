"""Finding the cheapest solver setting that plans as well as a reference."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from wmrt.data import Source
from wmrt.data.split import by_content, with_used
from wmrt.errors import Error
from wmrt.evaluate.compare import paired_success
from wmrt.evaluate.crew import Crew, Progress
from wmrt.evaluate.data import EvaluationData
from wmrt.evaluate.episodes import Protocol
from wmrt.evaluate.guards import check_pictures
from wmrt.evaluate.policy import describe
from wmrt.evaluate.report import EPISODE_SOURCES, Report, Table, header, percent
from wmrt.evaluate.scenarios import Scenarios, choose_scenarios
from wmrt.evaluate.simulation import named
from wmrt.evaluate.success import evaluate_success
from wmrt.files import PathLike, expand, owned
from wmrt.kernels.card import card
from wmrt.runtime.backends import BACKENDS, why_unavailable
from wmrt.runtime.backends.engines import with_engines
from wmrt.runtime.bundle import Bundle, holds_engines
from wmrt.runtime.inputs import Arrays
from wmrt.runtime.planner import Planner
from wmrt.runtime.solvers import CEM, ICEM, Solver

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Samples, iterations and elites.
SIZES = ((16, 2, 4), (32, 3, 4), (64, 3, 8), (64, 5, 8), (100, 10, 10), (300, 10, 30))
REFERENCE = "reference"
CONFIRMING = 3  # scenarios that confirm, for each that chooses

log = logging.getLogger(__name__)


def tune(
    reference: Planner,
    data: Source | None,
    out: PathLike,
    *,
    task: str | None = None,
    latency_ms: float | None = None,
    solvers: Iterable[Solver] | None = None,
    precisions: Sequence[str] | None = None,
    scenarios: int = 200,
    tolerance: float = 0.02,
    seed: int = 42,
    goal_offset: int | None = None,
    protocol: Protocol | None = None,
    check_render: bool = True,
    allow_trained: bool = False,
    crew: Crew | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Write to `out` the fastest setting that succeeds as often as `reference`, or the best in `latency_ms`.

    Each runs as it would be deployed. Half of the episodes make the choice, and the other half test it.
    Unless its whole interval there lies within `tolerance` of the reference, it is dropped, if `latency_ms`
    allows the reference.
    """
    out, crew, protocol = expand(out), crew or Crew(), protocol or Protocol()
    protocol = replace(protocol, deployed=True, final=False)  # only success at any step counts here
    control = protocol.history, protocol.replan_every, reference.given_cost and reference.cost
    protocol.controller(reference)  # settings that cannot run, or be stored, are refused now
    reference.bundle.with_settings(reference.solver).with_control(*control)
    page = out.with_name(out.name + ".html")
    if not 0 <= tolerance <= 1 or not (latency_ms is None or 0 < latency_ms < math.inf):
        raise Error("The tolerance must be a fraction from 0 to 1, and the latency a positive time.")
    with owned(out, page):
        if out.exists() and not overwrite:
            raise Error(f"{out} exists. Name another file with -o, or pass --overwrite.")
        eval_data = EvaluationData(data, task, reference.spec, allow_trained=allow_trained, times=2)
        choosing, confirming = _halves(eval_data, scenarios, seed, goal_offset)
        if check_render:
            check_pictures(eval_data)
        solvers = list(_solvers(reference) if solvers is None else solvers)
        views = eval_data.views(choosing.rows(eval_data)[0] + np.array([0, choosing.goal_offset]))
        frames = [named(each) for each in eval_data.simulation.observe(views)]
        fastest = reference if holds_engines(out) else _on_fastest_backend(reference, frames)
        bases = _in_precisions(fastest, precisions, crew.threads, frames[0])
        planners = {REFERENCE: reference} | _candidates(reference, solvers, bases)
        times = {label: _latency_ms(planner, *frames) for label, planner in planners.items()}
        allowed = [label for label in planners if times[label] <= (latency_ms or times[REFERENCE])]
        if not allowed:
            raise Error(
                f"No setting plans within {latency_ms} ms here; the fastest takes {min(times.values()):.2f}."
            )
        run = partial(
            evaluate_success,
            data=eval_data.dataset,
            task=task,
            protocol=protocol,
            baselines=False,
            check_render=False,
            crew=crew,
            progress=progress,
        )
        sweep = run({label: planners[label] for label in (REFERENCE, *allowed)}, scenarios=choosing)
        swept = sweep.results["planners"]
        rates = {label: each["success_ex_noop"] for label, each in swept.items()}
        choice = choose(rates, times, latency_ms)
        trial = run({label: planners[label] for label in (REFERENCE, choice)}, scenarios=confirming)
        hard, metric = ~trial.episodes["noop:any"], trial.results["metric"]
        outcomes = (trial.episodes[f"success:{label}:{metric}"][hard] for label in (choice, REFERENCE))
        confirmation = paired_success(next(outcomes), next(outcomes), trial.episodes["episode"][hard])
        confirmed = choice == REFERENCE or confirmation["interval"][0] >= -tolerance
        written = choice if confirmed or REFERENCE not in allowed else REFERENCE
        met = np.union1d(*(half.columns()["episode"] for half in (choosing, confirming)))
        split = with_used(
            reference.spec.split and by_content(reference.spec.split, eval_data.dataset),
            eval_data.dataset,
            met,
        )
        _tuned(planners[written], out, control).with_spec(split=split).save(out)

    settings = {
        label: describe(planners[label])
        | {
            "latency_ms": times[label],
            "success_ex_noop": rates[label],
            "interval": swept[label]["success_ex_noop_interval"],
        }
        for label in sorted(swept, key=times.__getitem__)
    }
    halves = {"choosing": choosing.describe(eval_data), "confirming": confirming.describe(eval_data)}
    results = header(
        "tune", eval_data, protocol.describe() | halves | {"latency_ms": latency_ms, "tolerance": tolerance}
    ) | {
        "bundle": str(out),
        "report": str(page),
        "episodes_used": eval_data.standing(met),
        "choice": choice,
        "confirmed": confirmed,
        "confirmation": confirmation | {"scenarios": int(hard.sum())},
        "written": settings[written] | {"label": written},
        "speedup": times[REFERENCE] / times[written],
        "settings": settings,
    }
    report = _report(results, f"{reference.solver}, {reference.precision}", len(choosing))
    report.write_html(page)
    return report


def _halves(eval_data: EvaluationData, count: int, seed: int, goal_offset: int | None) -> list[Scenarios]:
    """Scenarios to choose on, and from other episodes more to confirm on, which only two settings run."""
    episodes = eval_data.episodes()
    if len(episodes) < 2:
        raise Error("Tuning needs two or more episodes to measure on: some to choose, others to confirm.")
    halves = [
        choose_scenarios(eval_data, times * count, [seed], goal_offset, episodes[half::2])
        for half, times in enumerate((1, CONFIRMING))
    ]
    if any(eval_data.noops(half.rows(eval_data), half.goal_rows(eval_data))["any"].all() for half in halves):
        raise Error("Every scenario is solved at the start. Raise --scenarios or --goal-offset.")
    return halves


def _tuned(planner: Planner, out: Path, control: tuple = ()) -> Bundle:
    """The bundle whose defaults are this planner's settings."""
    bundle = planner.bundle.with_settings(planner.solver, planner.executor.choice.precision)
    bundle = bundle.with_control(*control)
    if planner.on_gpu:
        bundle = bundle.changed(backends=bundle.manifest.backends | {card().name: planner.backend})
    if holds_engines(out):
        return with_engines(bundle, "fp32" if planner.precision == "fp32" else "fp16")
    return bundle


def choose(rates: Mapping[str, float], times: Mapping[str, float], latency_ms: float | None) -> str:
    """The fastest of the settings that reach the reference's rate or, within `latency_ms`, the best rate."""
    allowed = [label for label in rates if latency_ms is None or times[label] <= latency_ms]
    bar = rates[REFERENCE] if latency_ms is None else max(rates[label] for label in allowed)
    return min((label for label in allowed if rates[label] >= bar), key=times.__getitem__)


def _solvers(reference: Planner) -> Iterator[Solver]:
    horizon, has_proposal = reference.solver.horizon, reference.spec.proposal is not None
    if has_proposal:
        yield CEM(samples=2, elites=1, iterations=0, horizon=horizon, proposal=True)
    for proposal in (False, True) if has_proposal else (False,):
        for samples, iterations, elites in SIZES:
            for kind in (CEM, ICEM):
                yield kind(
                    samples=samples, iterations=iterations, elites=elites, horizon=horizon, proposal=proposal
                )


def _on_fastest_backend(reference: Planner, frames: list[Arrays]) -> Planner:
    """On a GPU, the reference's setting on whichever backend plans it fastest."""
    planners = [reference]
    for name, entry in BACKENDS.items():
        if reference.on_gpu and entry.on_gpu and name != reference.backend and not why_unavailable(name):
            try:
                planners.append(Planner(reference.bundle, reference.solver, name, reference.threads))
            except Error as error:
                log.info("Leaving out %s: %s", name, error)
    return min(planners, key=lambda each: _latency_ms(each, *frames)) if planners[1:] else reference


def _in_precisions(
    reference: Planner, precisions: Sequence[str] | None, threads: int | None, frame: Arrays
) -> list[Planner]:
    """A planner for each precision that loads and changes the result. A small model has no int8 layer."""
    spec, bases = reference.spec, dict[bytes, Planner]()
    actions = np.tile(spec.actions.high, (1, spec.frameskip, 1))
    for precision in precisions or ("fp32", "fp16" if reference.on_gpu else "int8"):
        base = reference
        if precision != reference.precision:
            try:
                base = Planner(reference.bundle, reference.solver, reference.backend, threads, precision)
            except Error as error:
                log.info("Leaving out %s: %s", precision, error)
                continue
        bases.setdefault(base.predict(frame, actions).tobytes(), base)
    return list(bases.values())


def _candidates(reference: Planner, solvers: list[Solver], bases: list[Planner]) -> dict[str, Planner]:
    candidates: dict[str, Planner] = {}
    for base, solver in product(bases, dict.fromkeys((*solvers, reference.solver))):
        if (solver, base.executor.choice) != (reference.solver, reference.executor.choice):
            label = f"{solver if solver.iterations else 'the proposal alone'}, {base.precision}"
            if base.backend != reference.backend:
                label += f" on {base.backend}"
            while label in candidates:
                label += "'"
            candidates[label] = base.with_solver(solver).with_cost(reference.given_cost)
    return candidates


def _latency_ms(planner: Planner, observation: Arrays, goal: Arrays) -> float:
    """The median time of one plan, after a first that warms the backend up."""
    times: list[float] = []
    while len(times) < 3 or (len(times) < 30 and sum(times[1:]) < 0.1):
        start = time.perf_counter()
        planner.plan(observation, goal, len(times))
        times.append(time.perf_counter() - start)
    return 1000 * float(np.median(times[1:]))


def _report(results: dict[str, Any], reference: str, count: int) -> Report:
    choice, trial, written = results["choice"], results["confirmation"], results["written"]
    verdict = "It holds."
    if not results["confirmed"]:
        verdict = "That is more than the tolerance below the reference."
        if trial["difference"] >= -results["setup"]["protocol"]["tolerance"]:
            verdict = "That could be more than the tolerance below the reference. More episodes would tell."
    notes = [
        f"The reference is {reference}. Scenarios come from {EPISODE_SOURCES[results['episodes_used']]}.",
        f"The choice on {count} scenarios is: {choice}.",
        f"On {trial['scenarios']} scenarios from other episodes, without no-ops, it solves "
        f"{percent(trial['success'])} and the reference {percent(trial['reference_success'])}: "
        f"a difference of {percent(trial['difference'], trial['interval'], '+')} points. {verdict}",
        f"The new bundle has: {written['label']}, {written['latency_ms']:.3g} ms a plan, "
        f"{results['speedup']:.1f} times the reference's speed.",
    ]
    rows = [
        (
            f"{label} (chosen)" if label == choice else label,
            f"{each['latency_ms']:.2f}",
            percent(each["success_ex_noop"], each["interval"]),
        )
        for label, each in results["settings"].items()
    ]
    tables = [Table("The sweep", ("Setting", "ms a plan", "Success without no-ops"), rows)]
    plots = {"Success against latency": partial(_plot, results["settings"], choice)}
    return Report(f"Tuning on {results['task']}", results, notes, tables, plots)


def _plot(settings: Mapping[str, Mapping[str, Any]], choice: str, axes: "Axes") -> None:
    points = {label: (each["latency_ms"], 100 * each["success_ex_noop"]) for label, each in settings.items()}
    families: dict[str, list[tuple[float, float]]] = {}
    for label, each in settings.items():
        family = f"{each['solver']['name']}{' + proposal' if each['proposal'] else ''}, {each['precision']}"
        families.setdefault(family, []).append(points[label])
    for family, members in sorted(families.items()):
        axes.plot(*zip(*members, strict=True), ".-", linewidth=1, label=family)
    for name, label, marker in ((REFERENCE, REFERENCE, "s"), ("choice", choice, "o")):
        axes.plot(*points[label], marker, color="black", fillstyle="none", markersize=11, label=name)
    axes.set(xscale="log", xlabel="ms a plan", ylabel="success without no-ops, %")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
