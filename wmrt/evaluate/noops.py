"""No-ops: the scenarios that are solved before the first action. They come from the data alone."""

from collections import Counter
from functools import partial
from typing import TYPE_CHECKING

from wmrt.data import Source
from wmrt.evaluate.data import EvaluationData
from wmrt.evaluate.report import Report, Table, claim, header, percent
from wmrt.evaluate.scenarios import GOAL_OFFSET, valid_starts
from wmrt.files import PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

CHUNK = 1 << 16


def evaluate_noops(
    data: Source | None = None,
    *,
    task: str | None = None,
    goal_offset: int = GOAL_OFFSET,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Report:
    """The share of all valid starts that are already at their goal, for each metric and for `any`."""
    eval_data = EvaluationData(data, task)
    head = header("noops", eval_data, {"goal_offset": goal_offset})
    starts = valid_starts(eval_data, goal_offset)
    counts: Counter[str] = Counter()
    for at in range(0, len(starts), CHUNK):
        rows = starts[at : at + CHUNK]
        noops = eval_data.noops(rows, rows + goal_offset)
        counts.update({metric: int(flags.sum()) for metric, flags in noops.items()})
    rates = {metric: count / len(starts) for metric, count in counts.items()}
    rows = [(metric, f"{counts[metric]:,}", percent(rate)) for metric, rate in rates.items()]
    report = Report(
        f"No-ops in {eval_data.task.name}",
        head | {"starts": len(starts), **rates, "counts": dict(counts)},
        [f"All {len(starts):,} valid starts, each with the goal {goal_offset} steps ahead."],
        [Table("Solved at the start", ("Metric", "Starts", "Share"), rows)],
        {"Share of the starts that are no-ops": partial(_plot, rates)},
    )
    with claim(out, head, overwrite) as folder:
        return report.save(folder)


def _plot(rates: dict[str, float], axes: "Axes") -> None:
    axes.bar_label(axes.bar(list(rates), [100 * rate for rate in rates.values()]), fmt="%.1f")
    axes.set_ylabel("no-ops, %")
