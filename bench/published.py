"""The TDV-LeWM paper's rows for the published Cube model, and the same weights with planning heads.

    python -m bench.published WEIGHTS [STAGE ...] --out runs/published

WEIGHTS is cube/lejepa_weights.ckpt of shonosukehida/LeWorldModel, or quentinll/lewm-cube. Each stage writes
a report under --out, and resumes if it was interrupted. The defaults suit a GPU. On 2 CPU cores,
`--scenarios 110 --episodes 200` gives about 180 without no-ops, and `success` takes about 90 minutes.
"""

import argparse
import csv
import json
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from time import perf_counter

import numpy as np

from wmrt import Planner
from wmrt.cores import cores
from wmrt.data import open_dataset
from wmrt.data.collect import cached_dataset
from wmrt.evaluate.compare import paired_success
from wmrt.evaluate.crew import Crew
from wmrt.evaluate.data import EvaluationData
from wmrt.evaluate.episodes import Protocol
from wmrt.evaluate.geometry import evaluate_geometry
from wmrt.evaluate.ranking import evaluate_ranking
from wmrt.evaluate.report import EPISODES, percent
from wmrt.evaluate.scenarios import choose_scenarios
from wmrt.evaluate.simulation import named
from wmrt.evaluate.statistics import rate_interval
from wmrt.evaluate.success import evaluate_success
from wmrt.runtime.backends import BACKENDS
from wmrt.runtime.parity import ELITES, elite_overlap
from wmrt.tools.demo import TEST_SEED

SEEDS = (7, 42, 101)  # the paper's
COMPARED_ITERATIONS = (1, 10, 30)  # of CEM, at which precisions are compared by their elites


class Fp16GraphPlanner(Planner):
    """Runs TensorRT's fp16 ONNX graph on the CPU, a combination that users are not offered."""

    def __init__(self, *arguments, **options):
        BACKENDS["cpu"] = BACKENDS["cpu"]._replace(precisions=("fp32", "int8", "fp16"))
        super().__init__(*arguments, **options)


def print_report(report):
    print(report.title, *report.notes, sep="\n")
    for table in report.tables:
        print(table.title, *(" | ".join(row) for row in (table.columns, *table.rows)), sep="\n  ", flush=True)


class Study:
    def __init__(self, options):
        self.options = options
        self.directory = options.out
        self.crew = Crew(workers=options.workers, threads=options.threads)

    @cached_property
    def dataset(self):
        """States only: evaluation renders the frames that it reads."""
        seed = TEST_SEED + self.options.validation
        return open_dataset(cached_dataset("cube", episodes=self.options.episodes, seed=seed, pixels=False))

    def export_bundle(self, source, name):
        if not (path := self.directory / name).exists():
            from wmrt.export import export

            export(source, path)
        return path

    @cached_property
    def bundle(self):
        return self.export_bundle(self.options.weights, "model.wmrt")

    @cached_property
    def bundle_with_heads(self):
        if not (checkpoint := self.directory / "ckpt.pt").exists():
            from wmrt.train import train_proposal

            result = train_proposal(self.options.weights, out=self.directory)
            print(f"Collecting episodes and fitting the heads took {result.seconds:.0f} s.", flush=True)
        return self.export_bundle(checkpoint, "heads.wmrt")

    @cached_property
    def evaluation_data(self):
        return EvaluationData(self.dataset, None, Planner.load(self.bundle, backend="cpu").spec)

    def evaluate(self, function, planner, name, **options):
        start_time = perf_counter()
        options = {"scenarios": self.options.scenarios, "seeds": SEEDS, "crew": self.crew} | options
        print_report(function(planner, self.dataset, out=self.directory / name, **options))
        print(f"{name} took {perf_counter() - start_time:.0f} s.\n", flush=True)

    def load_planner(self, bundle, solver=None, runner=None):
        """`runner` is BACKEND:PRECISION, and defaults to the machine's first choice."""
        backend, precision = runner.split(":") if runner else (None, None)
        kind = Fp16GraphPlanner if runner == "cpu:fp16" else Planner
        return kind.load(bundle, solver, backend, self.options.threads, precision)

    def measure_outcomes(self, planner, label, noops=False):
        """Return the columns of episodes.csv for the no-op scenarios or the others, evaluating them once."""
        name = f"{label}-{planner.backend}-{planner.precision}{'-noops' if noops else ''}"
        if not (path := self.directory / name / EPISODES).exists():
            protocol = Protocol(final=planner.on_gpu)  # on a CPU, a solved scenario gets no second plan
            options = {"scenarios": self.select_scenarios(noops), "seeds": None, "baselines": False}
            self.evaluate(evaluate_success, planner, name, protocol=protocol, **options)
        with path.open(newline="", encoding="utf-8-sig") as file:
            header, *rows = csv.reader(file)
        return dict(zip(header, np.array(rows, float).T, strict=True))

    def measure_success(self, planner, label):
        """Print a row of the paper's table."""
        start_time = perf_counter()
        parts = [self.measure_outcomes(planner, label, noops) for noops in (False, True)]
        for metric in ("cube", "gripper", "both"):
            for name, selected in (("with no-ops", parts), ("without no-ops", parts[:1])):
                solved = np.concatenate([part[f"success:planner:{metric}"] for part in selected])
                episodes = np.concatenate([part["episode"] for part in selected])
                rate = percent(solved.mean(), rate_interval(solved, episodes))
                print(f"{label}, {metric}, {name}: {rate} of {len(solved):,}")
        print(f"{label} took {perf_counter() - start_time:.0f} s in all.\n", flush=True)

    def select_scenarios(self, noops=False):
        """Return the drawn scenarios in which the cube or the gripper starts at its goal, or the others."""
        data = self.evaluation_data
        scenarios = choose_scenarios(data, self.options.scenarios, SEEDS)
        is_noop = data.noops(scenarios.rows(data), scenarios.goal_rows(data))["any"]
        return scenarios.model_copy(update={"starts": tuple(compress(scenarios.starts, is_noop == noops))})

    def render_scenes(self, count):
        """Return the (start, goal) observations of `count` scenarios that are not no-ops."""
        data = self.evaluation_data
        rows = np.random.default_rng(0).permutation(self.select_scenarios().rows(data))[:count]
        return [
            tuple(map(named, pair)) for pair in data.simulation.observe(data.views(rows[:, None] + (0, 25)))
        ]

    def run_success(self):
        """Success under the published protocol, with each of --solvers."""
        for solver in self.options.solvers:
            self.measure_success(self.load_planner(self.bundle, solver), solver)

    def run_ranking(self):
        """Spearman's correlation of latent cost with physical outcome, as the paper's code computes it."""
        count = min(self.options.scenarios, 200)
        planner = self.load_planner(self.bundle)
        self.evaluate(evaluate_ranking, planner, "ranking", scenarios=count, score_unclipped=True)

    def run_straightness(self):
        """With consecutive frames, and with frames a frameskip apart."""
        planner = self.load_planner(self.bundle)
        for spacing in (1, planner.spec.frameskip):
            self.evaluate(evaluate_geometry, planner, f"straightness-{spacing}", spacing=spacing)

    def run_elites(self):
        """Each runner's elites against the first one's, on the candidates of that one's search."""
        planners = {name: self.load_planner(self.bundle, "swm-cem", name) for name in self.options.runners}
        reference, *_ = planners.values()
        rng = np.random.default_rng(0)
        overlaps = {name: [] for name in list(planners)[1:]}
        for start, goal in self.render_scenes(16):
            mean, std = 0.0, 1.0
            for iteration in range(1, max(COMPARED_ITERATIONS) + 1):
                candidates = mean + std * rng.standard_normal((300, 25, reference.spec.actions.dim))
                actions = reference.spec.actions.denormalise(candidates)
                costs = reference.costs(start, goal, actions)
                for name in overlaps if iteration in COMPARED_ITERATIONS else ():
                    overlaps[name].append(elite_overlap(planners[name].costs(start, goal, actions), costs))
                elites = candidates[costs.argsort()[:ELITES]]
                mean, std = elites.mean(0), elites.std(0, ddof=1)
        for name, values in overlaps.items():
            means = np.reshape(values, (-1, len(COMPARED_ITERATIONS))).mean(0).round(3).tolist()
            print(f"{name}: the share of equal elites at iterations {COMPARED_ITERATIONS} is {means}.")

    def run_precision(self):
        """Each runner's success against the first one's, with the same scenarios and noise."""
        reference = None
        for runner in self.options.runners:
            columns = self.measure_outcomes(self.load_planner(self.bundle, "swm-cem", runner), "swm-cem")
            solved = columns["success:planner:cube"].astype(bool)
            reference = solved if reference is None else reference
            print(runner, paired_success(solved, reference, columns["episode"]), flush=True)

    def run_heads(self):
        """Add planning heads, and measure success on the scenarios and under the protocol of `success`."""
        self.measure_success(self.load_planner(self.bundle_with_heads), "heads")

    def run_speed(self):
        """One plan with heads, against stable-worldmodel's (SWM's) CEM 300 × 30 on the same weights."""
        import torch

        from bench.plan import median_seconds, tuned
        from tests.oracles.swm import swm_lewm, swm_planner
        from wmrt.interop.checkpoints import load_checkpoint
        from wmrt.interop.names import to_swm

        planner = self.load_planner(self.bundle_with_heads)
        device = "cuda" if planner.on_gpu else "cpu"
        torch.set_num_threads(planner.threads)
        peer = swm_lewm(planner.spec.architecture, planner.spec.block_dim)
        peer.load_state_dict(to_swm(load_checkpoint(self.options.weights).model, 5))
        images = [each["pixels"] for each in self.render_scenes(1)[0]]
        plans = {f"wmrt, {planner.backend} {planner.precision}": (partial(planner.plan, *images), 15)}
        peers = {"SWM": peer}
        if planner.on_gpu:  # on a CPU, compiling gains nothing: see bench/plan.py
            peers["SWM tuned"] = tuned(peer, True)
        for name, model in peers.items():
            swm_planner(model, iterations=3, device=device)(*images)  # warm-up
            plans[name] = (partial(swm_planner(model, device=device), *images), 1)
        rounds = []
        for _ in range(3):
            rounds.append([median_seconds(*entry) for entry in plans.values()])
            print("Seconds in this round:", rounds[-1], flush=True)
        seconds = dict(zip(plans, np.median(rounds, 0).tolist(), strict=True))
        (self.directory / "speed.json").write_text(json.dumps(seconds))
        for name, value in seconds.items():
            print(f"{name}: {1000 * value:.1f} ms, {value / min(seconds.values()):.0f}× the fastest")


def main():
    stages = [name.removeprefix("run_") for name in vars(Study) if name.startswith("run_")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights")
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"default: all of {', '.join(stages)}")
    parser.add_argument("--out", type=Path, default=Path("runs/published"))
    parser.add_argument("--scenarios", type=int, default=5000, help="for each of the paper's three seeds")
    parser.add_argument("--episodes", type=int, default=1000, help="from which scenarios are drawn")
    parser.add_argument("--validation", action="store_true", help="use other episodes than the test set")
    parser.add_argument("--solvers", nargs="+", default=["swm-cem"], help="for `success`")
    parser.add_argument(
        "--runners",
        nargs="+",
        metavar="BACKEND:PRECISION",
        default=["cpu:fp32", "cpu:int8", "cpu:fp16"],
        help="for `elites` and `precision`; the first is the reference",
    )
    parser.add_argument("--workers", type=int, default=min(cores(), 8))
    parser.add_argument("--threads", type=int, help="of each planner")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(stages):
        parser.error(f"Unknown stage {min(unknown)}. Choose from: {', '.join(stages)}.")
    if "speed" in (options.stages or stages):
        from bench import fair

        fair.relaunch()
    study = Study(options)
    for stage in options.stages or stages:
        getattr(study, f"run_{stage}")()


if __name__ == "__main__":
    main()
