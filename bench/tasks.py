"""Success of `wmrt fit`'s models on the simulated tasks: one task, method and seed a call, on one thread.

    python bench/tasks.py RUNS pusht phylatent 0 [--preset small] [--papers] [--verdict]
    python bench/tasks.py RUNS                   # the tables of what RUNS holds

A call trains what its folder in RUNS lacks. Scenarios come from episodes that are in no training set.
"""

import argparse
import json
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from wmrt import Planner
from wmrt.data import open_dataset
from wmrt.evaluate.collapse import evaluate_collapse
from wmrt.evaluate.crew import Crew
from wmrt.evaluate.episodes import Protocol
from wmrt.evaluate.offline import evaluate_offline
from wmrt.evaluate.robustness import evaluate_robustness
from wmrt.evaluate.success import evaluate_success
from wmrt.runtime.control.schedule import Replan, Schedule
from wmrt.tools.demo import test_set, training_set
from wmrt.tools.fit import BUNDLE, make_bundle
from wmrt.train.recipe import parse_settings
from wmrt.train.run import RecipeOptions

DEPLOYED, CREW = Protocol(deployed=True, final=False), Crew(workers=1, threads=1)


class NoDeadline(Schedule):
    def at(self, step):
        return Replan(self.horizon, self.frameskip, step > 0)


class Receding(Protocol):
    """Replanning as stable-worldmodel does it: each plan has the whole horizon, so the arrival moves away."""

    def controller(self, planner):
        controller = super().controller(planner)
        controller.schedule = NoDeadline(planner.solver.horizon, planner.spec.frameskip)
        return controller


def success(planners, data, scenarios, protocol=DEPLOYED):
    report = evaluate_success(
        planners, data, protocol=protocol, scenarios=scenarios, baselines=False, crew=CREW
    )
    return {label: each["success_ex_noop"] for label, each in report.results["planners"].items()}


def far(own, task, data, parts):
    """200 scenarios with the goal 100 steps off, or on TwoRoom anywhere, and a budget of 200 steps."""
    planners = {"own": own} | ({"latent distance": own.with_cost("Goal()")} if parts else {})
    where = {"goals": "any"} if task == "tworoom" else {"goal_offset": 100}
    protocol = replace(DEPLOYED, budget=200)
    results = evaluate_success(planners, data, protocol=protocol, scenarios=200, crew=CREW, **where).results
    policies = results["planners"] | results["baselines"]
    return {f"far: {label}": each["success_ex_noop"] for label, each in policies.items()}


def measure(options):
    settings = parse_settings(options.set)
    parts = (
        options.task,
        options.method,
        options.preset,
        *options.set,
        options.steps and f"{options.steps}steps",
        options.seed,
    )
    folder, found = options.runs / "-".join(str(x) for x in parts if x is not None), {}
    data, test = training_set(options.task), test_set(options.task)
    if not (folder / BUNDLE).exists():
        began = time.perf_counter()
        settings |= RecipeOptions(preset=options.preset, steps=options.steps, seed=options.seed).to_settings()
        make_bundle(data, folder, options.method, settings, threads=1)
        found["training s"] = time.perf_counter() - began
    own = Planner.load(folder / BUNDLE, threads=1)
    if options.scenarios:
        planners = {"own": own}
        if options.parts:
            planners["proposal alone"] = own.with_solver(replace(own.solver, iterations=0))
            planners["search alone"] = own.with_solver(replace(own.solver, proposal=False))
        found |= success(planners, test, options.scenarios)
        if options.parts:
            found |= success(
                {"no deadline": own}, test, options.scenarios, Receding(deployed=True, final=False)
            )
    if options.goals:
        found |= success({options.goals.stem: own}, open_dataset(options.goals), 300)
    if options.far:
        found |= far(own, options.task, open_dataset(options.goals) if options.goals else test, options.parts)
    if options.papers:
        found |= success({"swm-cem": own.with_solver("swm-cem")}, test, 100, Protocol(final=False))
        changes = evaluate_robustness(own, test, protocol=Protocol(replan_every=5), scenarios=40, crew=CREW)
        found |= {
            f"robustness: {name}": x["success_ex_noop"] for name, x in changes.results["changes"].items()
        }
    if options.folds:
        found["folded"] = evaluate_collapse(own, test, scenarios=200, crew=CREW).results["identifiability"]
    if options.verdict:
        results = evaluate_offline(own, data).results
        found |= {
            "passed": results["passed"],
            "error": results["prediction"]["ratio"],
            "seen": results["seen"],
        }
        found |= {name: results["ranking"][name]["beats"] for name in ("model", "blind")}
    with (options.runs / "results.jsonl").open("a") as file:
        print(line := json.dumps({"run": folder.name} | found), file=file)
    print(line)


def tables(runs):
    """Each figure of each kind of run, by seed."""
    found = defaultdict(lambda: defaultdict(dict))
    for line in map(json.loads, (runs / "results.jsonl").read_text().splitlines()):
        kind, _, seed = line.pop("run").rpartition("-")
        for name, value in line.items():
            found[kind][name][int(seed)] = value
    for kind, figures in sorted(found.items()):
        print(kind)
        for name, values in figures.items():
            print(
                f"  {name}: " + ", ".join(f"{value:.3f} ({seed})" for seed, value in sorted(values.items()))
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", type=Path)
    for name, kind in (("task", str), ("method", str), ("seed", int)):
        parser.add_argument(name, type=kind, nargs="?")
    parser.add_argument("--preset")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--folds", action="store_true", help="also how often far states have near latents")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--scenarios", type=int, default=300)
    parser.add_argument("--goals", type=Path, help="another dataset to take scenarios from")
    parser.add_argument("--parts", action="store_true", help="also the proposal alone, and the search alone")
    parser.add_argument("--far", action="store_true", help="also far goals, from --goals if that is given")
    parser.add_argument("--papers", action="store_true", help="also swm-cem, and robustness")
    parser.add_argument("--verdict", action="store_true", help="also the offline check")
    given = parser.parse_args()
    measure(given) if given.task else tables(given.runs)
