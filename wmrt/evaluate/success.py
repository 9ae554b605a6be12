"""Planning success on a dataset's scenarios, beside the baselines that show what it is worth."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from wmrt.data import Source
from wmrt.errors import Error
from wmrt.evaluate.baselines import BASELINES
from wmrt.evaluate.crew import WorkerContext, on_gpu
from wmrt.evaluate.episodes import Batch, Protocol, load_batch, run_batch
from wmrt.evaluate.journal import Entry
from wmrt.evaluate.policy import Policy, Subject, describe, published
from wmrt.evaluate.report import Report, Table, percent
from wmrt.evaluate.report.animation import animate, episodes_of
from wmrt.evaluate.runner import Evaluation, Options
from wmrt.evaluate.statistics import mean, rate_interval
from wmrt.runtime.control.controller import Controller
from wmrt.runtime.planner import Planner
from wmrt.swm import Adapter

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SHOWN = 3  # successes, and failures, that the report animates for each planner
DISTANCE_GROUPS = 5
CPU_BATCH, ACCELERATOR_BATCH = 16, 64

Columns = dict[str, np.ndarray]
Samples = dict[str, dict[int, list]]  # by caption, then by scenario: the actions taken


def evaluate_success(
    planners: Subject | Mapping[str, Subject],
    data: Source | None = None,
    *,
    protocol: Protocol | None = None,
    baselines: bool = True,
    **options: Unpack[Options],
) -> Report:
    """Run a planner or a policy, or several by label, on the same scenarios: `scenarios` for each of `seeds`.

    The first one's figures are at the top of the results, and all are under `planners`.
    """
    protocol, samples = protocol or Protocol(), Samples()
    given = planners if isinstance(planners, Mapping) else {"planner": planners}
    planners = {label: _subject(each, protocol) for label, each in given.items()}
    if not planners or planners.keys() & BASELINES:
        raise Error(f"Give at least one planner, under a label other than {', '.join(BASELINES)}.")
    described = {label: describe(each) | _control(each, protocol) for label, each in planners.items()}
    run = Evaluation("success", planners, data, 100, **options)
    eval_data, rows, goals = run.eval_data, run.rows, run.goals
    # Nothing was recorded between a start and a goal in another episode.
    others = [x for x in BASELINES if baselines and not (x == "replay" and run.scenarios.goals)]
    for each in planners.values():
        if isinstance(each, Adapter):
            each.bounds = eval_data.task.action_low, eval_data.task.action_high
    run.columns |= {f"noop:{metric}": flags for metric, flags in eval_data.noops(rows, goals).items()}

    def load(at: np.ndarray) -> Batch:
        return load_batch(
            eval_data, at, rows[at], goals[at], run.columns["seed"][at], protocol, planners, others
        )

    def sampled(entry: Entry) -> Entry:
        for name, taken in entry["samples"].items():
            samples[name] = dict(sorted((samples.get(name, {}) | dict(taken)).items())[:SHOWN])
        return entry

    with run.claimed(protocol.describe() | {"baselines": baselines}, planners=described):
        batch = ACCELERATOR_BATCH if on_gpu(planners) else CPU_BATCH
        entries = run.entries(load, partial(_entry, protocol), batch, len(planners) + len(others))
        run.columns |= run.gather(map(sampled, entries), "events")
        return run.finish(_report(run, described, samples, others))


def _subject(given: Any, protocol: Protocol) -> Subject:
    if isinstance(given, Planner):
        return given if protocol.deployed else published(given)
    if isinstance(given, Policy) and not isinstance(given, type):
        return given
    if hasattr(given, "get_action") and not isinstance(given, type):
        return Adapter(given)
    raise Error(
        "Give a wmrt.Planner, an object with reset(goal) and act(obs), or a stable-worldmodel policy; "
        f"got {given!r:.80}."
    )


def _control(subject: Subject, protocol: Protocol) -> dict[str, int]:
    """The settings of the controller that runs it, if one does."""
    loop = protocol.controller(subject) if isinstance(subject, Planner) else subject
    if not isinstance(loop, Controller):
        return {}
    return {"history": loop.history, "replan_every": loop.schedule.at(0).steps}


def _entry(protocol: Protocol, context: WorkerContext, batch: Batch) -> Entry:
    """A batch's outcomes, and the actions of the first few successes and failures that are not no-ops."""
    events: dict[str, list] = {}
    samples = {}
    for policy, outcome in run_batch(context, batch, protocol).items():
        judged = {"success": outcome.ever} | ({"final": outcome.final} if protocol.final else {})
        for kind, flags in judged.items():
            events |= {f"{kind}:{policy}:{metric}": values.tolist() for metric, values in flags.items()}
        if policy in context.subjects:
            won = next(iter(outcome.ever.values()))
            for name, shown in (("successes", won), ("failures", ~won)):
                places = np.flatnonzero(shown & ~batch.noops)[:SHOWN]
                samples[f"{policy}: {name}"] = [
                    (int(batch.numbers[i]), outcome.actions[i].tolist()) for i in places
                ]
    return {"numbers": batch.numbers.tolist(), "events": events, "samples": samples}


def metrics_of(columns: Mapping[str, np.ndarray]) -> list[str]:
    return [name.removeprefix("noop:") for name in columns if name.startswith("noop:") and name != "noop:any"]


def _rates(columns: Columns, policy: str, metric: str) -> dict[str, Any]:
    """Without no-ops means without the scenarios in which any part starts at its goal."""
    rates: dict[str, Any] = {}
    for name, kind in (("success", "success"), ("success_final", "final")):
        for suffix, counted in (("", slice(None)), ("_ex_noop", ~columns["noop:any"])):
            judged = columns.get(f"{kind}:{policy}:{metric}")
            events = np.empty(0) if judged is None else judged[counted]
            rates[name + suffix] = mean(events)
            rates[f"{name}{suffix}_interval"] = rate_interval(events, columns["episode"][counted])
    return rates


def _summary(columns: Columns, policy: str) -> dict[str, Any]:
    by_metric = {metric: _rates(columns, policy, metric) for metric in metrics_of(columns)}
    main = next(iter(by_metric))
    events, by_seed = columns[f"success:{policy}:{main}"], {}
    for seed in np.unique(columns["seed"]):
        own = columns["seed"] == seed
        by_seed[str(seed)] = {
            "success": mean(events[own]),
            "success_ex_noop": mean(events[own & ~columns["noop:any"]]),
        }
    return by_metric[main] | {
        "metrics": by_metric,
        "by_seed": by_seed,
        "by_distance": _by_distance(columns, events),
    }


def _by_distance(columns: Columns, events: np.ndarray) -> list[dict[str, Any]]:
    """Success in equal groups of the scenarios that are not no-ops, the nearest goals first."""
    order = columns["distance"].argsort(kind="stable")
    return [
        {
            "distance": mean(columns["distance"][group]),
            "success": mean(events[group]),
            "scenarios": len(group),
        }
        for group in np.array_split(order[~columns["noop:any"][order]], DISTANCE_GROUPS)
        if len(group)
    ]


def _report(
    run: Evaluation, described: Mapping[str, Any], samples: Samples, baselines: Sequence[str]
) -> Report:
    eval_data, chosen, columns, settings = run.eval_data, run.scenarios, run.columns, run.settings
    metrics = metrics_of(columns)
    measure, columns["distance"] = eval_data.distances(run.rows, run.goals)
    planned = {label: each | _summary(columns, label) for label, each in described.items()}
    others = {name: _summary(columns, name) for name in baselines}
    results: dict[str, Any] = {
        "scenarios_ex_noop": int((~columns["noop:any"]).sum()),
        "metric": metrics[0],
        "noop_rate": mean(columns[f"noop:{metrics[0]}"]),
        "noop_rates": {metric: mean(columns[f"noop:{metric}"]) for metric in (*metrics, "any")},
        **next(iter(planned.values())),
        "planners": planned,
        "baselines": others,
    }
    where = "from another episode" if chosen.goals else f"{chosen.goal_offset} steps ahead"
    notes = [
        f"{len(chosen):,} scenarios from {run.source()}; "
        f"{results['scenarios_ex_noop']:,} are not solved at the start.",
        f"Goal {where}, budget {settings['budget']} steps. Brackets hold 95% intervals.",
    ]
    for label, subject in run.subjects.items():
        if isinstance(subject, Planner):
            solver, control = subject.solver, described[label]
            notes.append(
                f"{label}: {solver}{'' if solver.proposal else ', no proposal'}, horizon {solver.horizon}, "
                f"cost {subject.cost}, observed frames {control['history']}, replanning every "
                f"{control['replan_every']} steps, {subject.precision} on {subject.backend}."
            )
    policies = planned | others
    keys = ("success", "success_ex_noop", "success_final", "success_final_ex_noop")
    tables = [
        Table(
            f"Success ({metric}; {percent(results['noop_rates'][metric])} no-ops)",
            ("", "At any step", "Without no-ops", "At the final step", "Final, without no-ops"),
            [
                (policy, *(percent(rates[key], rates[f"{key}_interval"]) for key in keys))
                for policy, summary in policies.items()
                for rates in [summary["metrics"][metric]]
            ],
        )
        for metric in metrics
    ]
    animations = {
        name: partial(
            animate,
            eval_data.simulation,
            episodes_of(eval_data, run.rows[list(kept)], run.goals[list(kept)], kept.values()),
        )
        for name, kept in samples.items()
        if kept
    }
    plots = {f"Success ({metrics[0]}), with 95% intervals": partial(_plot, policies)}
    if results["scenarios_ex_noop"]:
        plots["Success against the goal's distance, without no-ops"] = partial(_plot_far, policies, measure)
    return Report(f"Planning success on {eval_data.task.name}", results, notes, tables, plots, animations)


def _plot(policies: Mapping[str, Mapping[str, Any]], axes: "Axes") -> None:
    for shift, key, label in ((-0.2, "success", "all scenarios"), (0.2, "success_ex_noop", "without no-ops")):
        rates = 100 * np.array([each[key] or 0 for each in policies.values()])
        bounds = 100 * np.array([each[f"{key}_interval"] or (0, 0) for each in policies.values()]).T
        axes.barh(
            np.arange(len(rates)) + shift, rates, 0.38, xerr=abs(bounds - rates), capsize=2, label=label
        )
    axes.set_yticks(range(len(policies)), list(policies))
    axes.invert_yaxis()
    axes.set(xlim=(0, 101), xlabel="success, %")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2)


def _plot_far(policies: Mapping[str, Mapping[str, Any]], measure: str, axes: "Axes") -> None:
    for name, summary in policies.items():
        groups = summary["by_distance"]
        style = "o:" if name in BASELINES else "o-"
        axes.plot([x["distance"] for x in groups], [100 * x["success"] for x in groups], style, label=name)
    axes.set(ylim=(-2, 102), ylabel="success, %", xlabel=f"distance from the start to the goal ({measure})")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
