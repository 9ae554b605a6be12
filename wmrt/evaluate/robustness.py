"""Success on the same scenarios as the light, the colours, the noise and the camera change."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from wmrt.data import Source
from wmrt.errors import Error
from wmrt.evaluate.crew import WorkerContext
from wmrt.evaluate.disturbances import UNCHANGED, USUAL, Disturbance
from wmrt.evaluate.episodes import Batch, Protocol, load_batch, run_batch
from wmrt.evaluate.journal import Entry
from wmrt.evaluate.policy import describe, published
from wmrt.evaluate.report import Report, Table, percent
from wmrt.evaluate.runner import Evaluation, Options
from wmrt.evaluate.statistics import mean, paired_interval, rate_interval
from wmrt.runtime.planner import Planner

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GROUP = 10  # scenarios that share a factor's value and a patch's place


def evaluate_robustness(
    planner: Planner,
    data: Source | None = None,
    *,
    protocol: Protocol | None = None,
    disturbances: Sequence[Disturbance] | None = None,
    **options: Unpack[Options],
) -> Report:
    """The goal is seen under the same change as the robot. By default, every usual change and factor."""
    protocol = replace(protocol or Protocol(), final=False)
    if not planner.spec.cameras:
        raise Error("This model reads no camera, so no change of a picture reaches it.")
    planners = {"planner": planner if protocol.deployed else published(planner)}
    run = Evaluation("robustness", planners, data, 100, **options)
    eval_data, rows, goals = run.eval_data, run.rows, run.goals
    eval_data.drawn, run.crew = True, replace(run.crew, batch=GROUP)
    if disturbances is None:
        disturbances = [*USUAL, *(Disturbance("factor", factor=each) for each in eval_data.task.factors)]
    every = [UNCHANGED, *disturbances]
    run.columns["noop:any"] = eval_data.noops(rows, goals)["any"]

    def load(at: np.ndarray) -> Batch:
        return load_batch(eval_data, at, rows[at], goals[at], run.columns["seed"][at], protocol, planners)

    with run.claimed(
        protocol.describe() | {"changes": list(map(str, every))}, **describe(planners["planner"])
    ):
        found = run.gather(run.entries(load, partial(_entry, protocol, every), GROUP, len(every)))
        return run.finish(_report(run, found))


def _entry(protocol: Protocol, every: Sequence[Disturbance], context: WorkerContext, batch: Batch) -> Entry:
    found = {}
    for each in every:
        seeded = each._replace(seed=int(batch.numbers[0]) // GROUP)
        disturbed = WorkerContext(replace(context.simulation, disturbance=seeded), context.subjects)
        outcome = run_batch(disturbed, batch, protocol)["planner"]
        found[str(each)] = next(iter(outcome.ever.values())).tolist()
    return {"numbers": batch.numbers.tolist(), "found": found}


def _report(run: Evaluation, found: dict[str, np.ndarray]) -> Report:
    hard = ~run.columns["noop:any"]
    groups, plain = run.columns["episode"][hard], found[str(UNCHANGED)][hard]
    changes: dict[str, Any] = {
        name: {
            "success_ex_noop": mean(events[hard]),
            "interval": rate_interval(events[hard], groups),
            "change": mean(events[hard].astype(float) - plain),
            "change_interval": paired_interval(events[hard], plain, groups),
        }
        for name, events in found.items()
    }
    rows = [
        (name, percent(x["success_ex_noop"], x["interval"]), percent(x["change"], x["change_interval"], "+"))
        for name, x in changes.items()
    ]
    notes = [
        f"{hard.sum():,} scenarios from {run.source()} that are not solved at the start. "
        "Brackets hold 95% intervals.",
        "A row such as agent.color takes new values from stable-worldmodel's range for that factor.",
    ]
    return Report(
        f"Robustness on {run.eval_data.task.name}",
        {"scenarios_ex_noop": int(hard.sum()), "changes": changes},
        notes,
        [Table("Success without no-ops", ("Change", "Success", "Against unchanged, points"), rows)],
        {"Success under each change": partial(_plot, changes)},
        episodes={f"success:{name}": events for name, events in found.items()},
    )


def _plot(changes: dict[str, Any], axes: "Axes") -> None:
    axes.barh(list(changes), [100 * (each["success_ex_noop"] or 0) for each in changes.values()])
    axes.invert_yaxis()
    axes.set(xlim=(0, 101), xlabel="success without no-ops, %")
