"""Markdown tables from the data that `bench.papers` writes.

python -m bench.papers_tables                             # those of docs/papers.md
python -m bench.papers_tables runs/papers/paper/papers.json
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import sem, t

from bench.papers import METHODS, PLANNERS, SEEDS, VARIANTS, Run

PUBLISHED = Path(__file__).with_name("papers.json")
NAMES = {
    "lewm": "LeWM",
    "tdv": "TDV-LeWM",
    "phylatent": "PhyLatent",
    "no-psg-fra": "PhyLatent without PSG and FRA",
    "no-svic": "PhyLatent without SVIC",
    "no-casc-ld": "PhyLatent without CASC and LD",
    "tdv-phylatent": "PhyLatent with TDV",
}
# Each task's main metric, and the physical cost that it is ranked by.
TASKS = {
    "tworoom": ("agent", "agent"),
    "cube": ("cube", "combined"),
    "reacher": ("joints", "joints"),
    "pusht": ("pose", "position"),
}
COLLAPSES = ("invariance", "identifiability", "counterfactual")

Data = dict[str, dict[str, Any]]  # by run, then by figure
Estimate = Sequence[float]  # a value, then the two ends of its interval over scenarios if it has one


def pooled(estimates: Sequence[Estimate]) -> tuple[float, float, float]:
    """The mean over training seeds, and a 95% interval for both the seeds and the scenarios.

    On each side, Student's half-width over seeds and a run's mean half-width add in quadrature. Runs share
    their scenarios, so more seeds do not narrow the second.
    """
    values = np.array([each[0] for each in estimates])
    between = t.ppf(0.975, len(values) - 1) * sem(values) if len(values) > 1 else 0.0
    within = np.mean([np.subtract(each[1:] or [each[0]] * 2, each[0]) for each in estimates], axis=0)
    below, above = np.hypot(within, between)
    return values.mean(), values.mean() - below, values.mean() + above


def _cell(estimates: Sequence[Estimate], kind: str) -> str:
    if not estimates:
        return "–"
    scale, least, digits, end_digits = {
        "rate": (100, 0, ".1f", ".0f"),
        "rare": (100, 0, ".1f", ".1f"),
        "points": (100, -1, "+z.1f", "+.1f"),
        "correlation": (1, -1, "z.2f", "z.2f"),
    }[kind]
    value, low, high = scale * np.clip(pooled(estimates), least, 1)
    ends = f" [{low:{end_digits}}, {high:{end_digits}}]" if low < high else ""
    return f"{value:{digits}}{ends}"


class Task:
    """One task's runs."""

    def __init__(self, data: Data, name: str) -> None:
        self._data, self.name = data, name
        self.metric, self.ranked = TASKS[name]
        self.variants = [variant for variant in VARIANTS if self.found(variant, "scenarios")]

    def get_label(self, variant: str) -> str:
        differs_from_preset = (self.name, variant) == ("tworoom", "tdv")
        return NAMES[variant] + ", with `sigreg.weight=0.083`" * differs_from_preset

    def found(self, variant: str, figure: str) -> list[Estimate]:
        by_seed = (self._data.get(str(Run(self.name, variant, seed)), {}).get(figure) for seed in SEEDS)
        return [each for each in by_seed if each is not None]

    def cell(self, variant: str, figure: str, kind: str = "rate") -> str:
        return _cell(self.found(variant, figure), kind)

    def success(self) -> str:
        hard, every = f"{self.metric} success_ex_noop", f"{self.metric} success"
        rows = [
            (
                self.get_label(variant),
                self.cell(variant, f"swm-cem {every}"),
                self.cell(variant, f"swm-cem {hard}"),
                ", ".join(f"{100 * each[0]:.0f}" for each in self.found(variant, f"swm-cem {hard}")),
                self.cell(variant, f"swm-cem-difference {self.metric}", "points"),
                self.cell(variant, f"proposal {hard}"),
                self.cell(variant, f"proposal-alone {hard}"),
            )
            for variant in self.variants
        ]
        chance = self.cell("lewm", f"random {every}"), self.cell("lewm", f"random {hard}")
        columns = ("", "Success", "Without no-ops", "By seed", "Difference", "Proposal", "Proposal alone")
        return _table(columns, [*rows, ("Random actions", *chance, *[""] * 4)])

    def latents(self) -> str:
        rows = [
            (
                self.get_label(variant),
                self.cell(variant, f"ranking {self.ranked}", "correlation"),
                *(self.cell(variant, test, "rare") for test in COLLAPSES),
                self.cell(variant, "straightness", "correlation"),
            )
            for variant in self.variants
        ]
        return _table(("", "Ranking ρ", *map(str.capitalize, COLLAPSES), "Straightness"), rows)

    def planners(self) -> str:
        figures = [(part, rate) for part in ("cube", "gripper", "both") for rate in ("", "_ex_noop")]
        policies = [(planner, method) for planner in PLANNERS for method in METHODS] + [("random", "lewm")]
        rows = [
            (
                f"`{policy}`",
                NAMES[method] * (policy in PLANNERS),
                str(seeds) * (policy in PLANNERS),
                *(self.cell(method, f"{policy} {part} success{rate}") for part, rate in figures),
            )
            for policy, method in policies
            if (seeds := len(self.found(method, f"{policy} cube success")))
        ]
        columns = ["Without no-ops" if rate else part.capitalize() for part, rate in figures]
        return _table(("Planner", "Model", "Seeds", *columns), rows)


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (columns, ["---"] * len(columns), *rows))


def tables(data: Data) -> dict[str, str]:
    found: dict[str, str] = {}
    for task in (Task(data, name) for name in TASKS):
        if task.variants:
            found |= {f"{task.name} success": task.success(), f"{task.name} latents": task.latents()}
            found |= {"cube planners": task.planners()} if task.name == "cube" else {}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?", default=PUBLISHED)
    for title, table in tables(json.loads(parser.parse_args().data.read_text())).items():
        print(f"## {title}\n\n{table}\n")


if __name__ == "__main__":
    main()
