"""A verdict on a model from held-out recordings alone, with no simulator."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from wmrt.data import Source
from wmrt.errors import Error
from wmrt.evaluate.crew import Progress
from wmrt.evaluate.data import EvaluationData
from wmrt.evaluate.offline.measures import Figures, Stretches
from wmrt.evaluate.offline.recorded import Recorded
from wmrt.evaluate.offline.verdict import Check, checks
from wmrt.evaluate.policy import describe
from wmrt.evaluate.report import EPISODE_SOURCES, Report, Table, claim, header, percent
from wmrt.files import PathLike
from wmrt.runtime.bundle import Verdict
from wmrt.runtime.planner import Planner

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from wmrt.evaluate.offline.decoder import Decoder

STRETCHES, SLOW_STRETCHES, OTHERS = 512, 64, 4096
SHOWN_PICTURES = 6


def evaluate_offline(
    planner: Planner,
    data: Source,
    *,
    stretches: int | None = None,
    seed: int = 0,
    allow_trained: bool = False,
    out: PathLike | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Report:
    """`results["passed"]` is the verdict, and `results["checks"]` says what to change."""
    spec, advance = planner.spec, progress or (lambda done, total: None)
    eval_data = EvaluationData(data, None, spec, allow_trained=allow_trained)
    recorded, episodes = Recorded(planner, eval_data.dataset), eval_data.episodes()
    count = (SLOW_STRETCHES if recorded.slow else STRETCHES) if stretches is None else stretches
    if not 2 <= count <= 100_000:
        raise Error(f"stretches must be from 2 to 100,000; got {count}.")
    blocks, standing = planner.solver.horizon, eval_data.standing(episodes)
    rest = np.setdiff1d(np.arange(len(eval_data.dataset.lengths)), episodes)
    if not len(rest):  # the baseline and the decoder learn from episodes that are not measured on
        rest, episodes = episodes[::2], episodes[1::2] if len(episodes) > 1 else episodes
    rows = recorded.starts(episodes, blocks * spec.frameskip, count, seed)
    head = header("offline", eval_data, {"stretches": len(rows), "seed": seed}, **describe(planner))
    with claim(out, head, overwrite) as folder:
        held, decoder = Stretches(recorded, rows, blocks), None
        advance(1, 4)
        results: Figures = {"prediction": held.prediction(), "steadiness": held.steadiness(), "seen": None}
        results["ranking"] = held.ranking(recorded.starts(rest, held.steps, OTHERS))
        advance(2, 4)
        results["plans"] = held.plans()
        advance(3, 4)
        if spec.cameras:
            from wmrt.evaluate.offline.decoder import Decoder

            results["seen"] = held.seen(decoder := Decoder(recorded, rest))
        every = checks(results, bool(spec.health and spec.health.collapsed))
        results = {"passed": all(x.passed for x in every if x.required), "episodes_used": standing, **results}
        results["checks"] = [each._asdict() for each in every]
        advance(4, 4)
        report = Report(
            f"Offline check on {eval_data.dataset.path.name}: {'passed' if results['passed'] else 'FAILED'}",
            head | results,
            _notes(every, f"{len(rows):,} stretches of {held.steps} steps from {EPISODE_SOURCES[standing]}."),
            _tables(every, results),
            {"Prediction error, in the latent": partial(_plot, results["prediction"])},
            {"Real and imagined, under the recorded actions": partial(_film, held, decoder)}
            if decoder
            else {},
        )
        return report.save(folder)


def get_verdict(report: Report) -> Verdict:
    """Return what a bundle stores of an offline `report`."""
    failed_checks = [
        check["name"] for check in report.results["checks"] if check["required"] and not check["passed"]
    ]
    return Verdict(passed=report.results["passed"], failed_checks=tuple(failed_checks))


def _notes(every: list[Check], source: str) -> list[str]:
    faults = [f"{x.name}? No. {x.cure}" for x in every if not x.passed]
    return [source, *faults, "A pass is no proof: start slowly, with the robot's own limits in place."]


def _numbers(values: list[float]) -> str:
    """A few dimensions each, or else their median and their largest."""
    if len(values) <= 7:
        return ", ".join(f"{x:.3g}" for x in values)
    return f"median {np.median(values):.3g}, most {max(values):.3g}"


def _tables(every: list[Check], results: Figures) -> list[Table]:
    prediction, ranking, plans = results["prediction"], results["ranking"], results["plans"]
    verdicts = [
        (x.name, "yes" if x.passed else "NO" if x.required else "no (advice)", x.found) for x in every
    ]
    columns = ["Steps ahead", "Latent", "Copying"]
    errors = [
        map(str, prediction["steps"]),
        *((f"{x:.3f}" for x in prediction[k]) for k in ("error", "copying")),
    ]
    if state := prediction["state"]:
        columns += [state["name"], "Copying"]
        errors += [map(_numbers, state[key]) for key in ("error", "copying")]
    ranks = [
        (label, percent(ranking[key]["first"]), percent(ranking[key]["beats"]))
        for label, key in (("the model", "model"), ("with no picture", "blind"))
    ]
    motion = [(x, _numbers(plans[x]["speed"]), _numbers(plans[x]["jump"])) for x in ("planned", "recorded")]
    return [
        Table("Checks", ("", "", "Found"), verdicts),
        Table("Prediction error (root mean square)", columns, list(zip(*errors, strict=True))),
        Table(
            f"The recorded actions among {ranking['candidates']}", ("", "Rank first", "Others beaten"), ranks
        ),
        Table(
            f"Change of action in a step (the two agree in direction by {plans['agreement']:+.2f})",
            ("", "Root mean square", "Largest"),
            motion,
        ),
    ]


def _plot(prediction: dict[str, Any], axes: "Axes") -> None:
    for key, label in (("error", "the model"), ("copying", "copying the frame")):
        axes.plot(prediction["steps"], prediction[key], "o-", label=label)
    axes.set(xlabel="steps ahead", ylabel="root mean square error", ylim=(0, None))
    axes.legend()


def _film(held: Stretches, decoder: "Decoder") -> bytes:
    """Stretches from all over the upper half, by how far they move."""
    from wmrt.evaluate.offline.decoder import film

    order = np.linalg.norm(held.latents[:, -1] - held.latents[:, 0], axis=1).argsort()
    count = max(1, SHOWN_PICTURES // len(held.spec.cameras))
    shown = order[np.linspace(len(order) // 2, 0.95 * (len(order) - 1), count).astype(int)]
    rows = {
        "real": held.recorded.frames(held.frames[shown]),
        "seen by the model": decoder(held.latents[shown]),
        "imagined from the first frame": decoder(
            np.concatenate([held.latents[shown, :1], held.predicted[shown]], 1)
        ),
    }
    return film({label: list(each) for label, each in rows.items()}, held.spec.frameskip)
