"""The shape of the latent space: how straight its trajectories are, and how much of it is used."""

from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from wmrt.data import Source
from wmrt.errors import Error
from wmrt.evaluate.crew import WorkerContext
from wmrt.evaluate.policy import describe
from wmrt.evaluate.report import Report, Table, percent, signed
from wmrt.evaluate.runner import Evaluation, Options
from wmrt.evaluate.simulation import named
from wmrt.evaluate.statistics import mean, mean_interval, spread
from wmrt.model.monitors import collapse_monitors
from wmrt.runtime.planner import Planner

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BATCH = 64
EDGES = np.linspace(-1, 1, 11).round(1)
FRAMES_AN_EPISODE = 25  # encoding so many is about as much work as simulating one


def evaluate_geometry(
    planner: Planner, data: Source | None = None, *, spacing: int = 1, **options: Unpack[Options]
) -> Report:
    """Measure the cosine between consecutive latent velocities, and the collapse monitors.

    Args:
        planner: The model whose encoder is measured.
        data: The episodes. By default, a small set of the model's task is collected.
        spacing: Steps between the frames of a velocity. The TDV-LeWM paper's figures correspond to 1.
    """
    if spacing < 1:
        raise Error(f"spacing must be at least 1 step; got {spacing}.")
    options["goal_offset"] = 2 * spacing
    run = Evaluation("geometry", {"": planner}, data, 2000, simulated=False, **options)
    rows, places = np.unique(run.rows[:, None] + spacing * np.arange(3), return_inverse=True)
    batch, encoded = run.crew.batch or BATCH, []
    with run.claimed({"spacing": spacing}, **describe(planner, False)):
        jobs = (run.eval_data.views(rows[at : at + batch]) for at in range(0, len(rows), batch))
        for latents in run.map(_encode, jobs, len(rows) // FRAMES_AN_EPISODE):
            encoded.append(latents)
            run.advance(min(batch * len(encoded), len(rows)), len(rows))
        return run.finish(_report(run, np.concatenate(encoded), places))


def _report(run: Evaluation, latents: np.ndarray, places: np.ndarray) -> Report:
    cosines = straightness(latents[places.reshape(-1, 3)])
    defined = np.isfinite(cosines)
    shares = np.histogram(cosines[defined], EDGES)[0] / max(1, defined.sum())
    straight: dict[str, Any] = {
        "mean": mean(cosines[defined]),
        "std": spread(cosines[defined]),
        "mean_interval": mean_interval(cosines[defined], run.columns["episode"][defined]),
        "undefined": int((~defined).sum()),
        "histogram": {"edges": EDGES.tolist(), "shares": shares.tolist()},
    }
    health = collapse_monitors(latents)
    rows_shown = [
        ("straightness, mean ± std", signed(straight["mean"], straight["std"])),
        ("transitions where the latent stands still", f"{straight['undefined']:,}"),
        ("variance of a coordinate", f"{health['variance']:.3f}"),
        ("RMS of the mean", f"{health['mean_rms']:.3f}"),
        ("effective rank, of all dimensions", percent(health["effective_rank"])),
    ]
    return Report(
        f"Latent geometry on {run.eval_data.dataset.path.name}",
        {"straightness": straight, **health},
        [f"{len(run.rows):,} pairs of {run.settings['spacing']}-step transitions from {run.source()}."],
        [Table("Geometry", ("Measure", "Value"), rows_shown)],
        {"Straightness": partial(_plot, shares)},
        episodes={"straightness": cosines},
    )


def straightness(latents: np.ndarray) -> np.ndarray:
    """For (N, 3, D), the cosine between the two steps. NaN where one of them is zero."""
    before, after = np.diff(latents, axis=1).astype(np.float64).swapaxes(0, 1)
    with np.errstate(invalid="ignore"):
        cosines = (before * after).sum(1) / (np.linalg.norm(before, axis=1) * np.linalg.norm(after, axis=1))
    return cosines.clip(-1, 1)


def _encode(context: WorkerContext, views: np.ndarray) -> np.ndarray:
    return context.planner.encode(named(context.simulation.observe(views)))


def _plot(shares: np.ndarray, axes: "Axes") -> None:
    axes.bar(EDGES[:-1], 100 * shares, 0.19, align="edge")
    axes.set(xlabel="cosine between consecutive latent velocities", ylabel="transitions, %")
