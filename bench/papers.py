"""The comparisons of the TDV-LeWM and PhyLatent papers, run with wmrt's own commands.

    python -m bench.papers --out runs/papers                  # the small scale, for a CPU
    python -m bench.papers --out runs/papers --scale paper    # a GPU and the published datasets

Each command is printed before it runs. Run the script again and it goes on where it stopped. It writes
`papers.json` in `--out`, which `python -m bench.papers_tables` turns into tables.
"""

import argparse
import io
import json
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from wmrt.cli.app import app
from wmrt.files import atomic, expand

SEEDS = (0, 1, 2)
METHODS = ("lewm", "tdv", "phylatent")
# The method that each variant starts from, and its changes.
VARIANTS: dict[str, tuple[str, ...]] = {
    **{method: (method,) for method in METHODS},
    "no-psg-fra": ("phylatent", "--set=psg.weight=0", "--set=fra.weight=0"),
    "no-svic": ("phylatent", "--set=svic.weight=0"),
    "no-casc-ld": ("phylatent", "--set=casc.weight=0", "--set=ld.weight=0"),
    "tdv-phylatent": ("phylatent", "--set=tdv.weight=1"),
}
PLANNERS = {
    "swm-cem": ("--solver=swm-cem",),
    "proposal": (),  # the bundle's own setting: the proposal, then a short search
    "proposal-alone": ("--iterations=0",),
    "swm-icem": ("--solver=swm-icem",),
    "adam": ("--solver=adam",),
}
SLOW_PLANNERS = ("swm-icem", "adam")
# Cube has the TDV paper's search. The other tasks are in PhyLatent's alone, which searches less.
NARROW_SEARCH = ("--samples=100", "--elites=10")
DIAGNOSTICS = ("ranking", "collapse", "geometry")


class Collected(NamedTuple):
    """A task's data at the small scale. Presets were tuned on episodes that the training set holds out."""

    size: int
    render: str
    training: int  # episodes from seed 0
    test: int  # episodes from seed 1, which the published figures come from


@dataclass(frozen=True)
class Scale:
    preset: str
    data: dict[str, Collected | str]
    counts: dict[str, int]  # scenarios of each evaluation
    candidates: int  # in each scenario of the ranking
    slow_seeds: int  # training seeds that the slow planners run on
    in_process: bool  # a small run is shorter than its imports; a large one should free the GPU
    settings: tuple[str, ...] = ()  # further options of `wmrt train`
    proposal_settings: tuple[str, ...] = ()


SCALES = {
    "small": Scale(
        preset="small",
        data={
            "tworoom": Collected(32, "standard", 500, 300),
            "cube": Collected(64, "fast", 400, 100),
        },
        counts={"success": 300, "ranking": 40, "collapse": 300, "geometry": 2000},
        candidates=32,
        slow_seeds=1,
        in_process=True,
    ),
    "paper": Scale(
        preset="paper",
        data={
            "tworoom": "quentinll/lewm-tworooms",
            "cube": "quentinll/lewm-cube",
            "reacher": "quentinll/lewm-reacher",
            "pusht": "quentinll/lewm-pusht",
        },
        counts={"success": 2000, "ranking": 200, "collapse": 1000, "geometry": 100_000},
        candidates=64,
        slow_seeds=len(SEEDS),
        in_process=False,
    ),
}


class Run(NamedTuple):
    task: str
    variant: str
    seed: int

    def __str__(self) -> str:
        return "/".join(map(str, self))


def runs() -> Iterator[Run]:
    """Every table is whole at one seed before the next seed starts."""
    for seed in SEEDS:
        tasks = ("tworoom", "cube", "reacher", "pusht") if seed == SEEDS[0] else ("tworoom", "cube")
        yield from (Run(task, method, seed) for task in tasks for method in METHODS)
        yield from (Run("tworoom", variant, seed) for variant in VARIANTS if variant not in METHODS)


class Study:
    """The folder `out`, with a subfolder a run. A command is done once its JSON output is saved."""

    def __init__(self, scale: Scale, out: Path, threads: int | None = None) -> None:
        self.scale, self.out = scale, out
        self._threads = [f"--threads={threads}"] if threads else []
        self._workers = ["--workers=1"] if threads else []

    def wmrt(self, *arguments: object) -> dict[str, Any]:
        words = [*map(str, arguments), "--json"]
        print("wmrt", shlex.join(words), file=sys.stderr, flush=True)
        if not self.scale.in_process:
            return json.loads(subprocess.check_output([sys.executable, "-m", "wmrt", *words]))
        with redirect_stdout(io.StringIO()) as printed:
            if app(words, standalone_mode=False):  # Typer turns Ctrl-C into an exit status
                raise KeyboardInterrupt
        return json.loads(printed.getvalue())

    def once(self, record: Path, *arguments: object) -> None:
        if not record.exists():
            _save(record, self.wmrt(*arguments))

    def data(self, task: str) -> tuple[Path | str, Path | str]:
        """The training and test sets. In a published set, the test episodes are those held out."""
        source = self.scale.data[task]
        if isinstance(source, str):
            return source, source
        paths = self.out / task / "training.h5", self.out / task / "test.h5"
        for seed, (path, episodes) in enumerate(zip(paths, (source.training, source.test), strict=True)):
            if not path.exists():
                look = f"--size={source.size}", f"--render={source.render}", f"--seed={seed}"
                self.wmrt("collect", task, f"--episodes={episodes}", *look, "-o", path, *self._workers)
        return paths

    def train(self, run: Run) -> None:
        folder, (data, _) = self.out / str(run), self.data(run.task)
        model, head = folder / "model", folder / "head"
        source = f"--task={run.task}", f"--data={data}", f"--seed={run.seed}", *self._threads
        recipe = *VARIANTS[run.variant], f"--preset={self.scale.preset}", *self.scale.settings
        if (self.scale.preset, run.task, run.variant) == ("small", "tworoom", "tdv"):
            recipe = *recipe, "--set=sigreg.weight=0.083"  # a third of its paper's, as the other methods have
        resume = ["--resume"] if (model / "train-log").exists() else []
        self.once(folder / "train.json", "train", *recipe, *source, f"--out={model}", *resume)
        if not (head / "ckpt.pt").exists():
            self.wmrt(
                "train",
                "proposal",
                model / "ckpt.pt",
                *source,
                f"--out={head}",
                *self.scale.proposal_settings,
            )
        self.once(folder / "export.json", "export", head / "ckpt.pt", "-o", folder / "model.wmrt")

    def evaluate(self, run: Run, name: str) -> None:
        """`name` is a planner or a diagnostic. One seed draws the scenarios, so all runs are paired."""
        folder, (_, data) = self.out / str(run), self.data(run.task)
        kind = "success" if name in PLANNERS else name
        options = [f"--scenarios={self.scale.counts[kind]}", *self._threads, *self._workers]
        if kind == "success":
            first = (run.variant, run.seed, name) == ("lewm", SEEDS[0], "swm-cem")
            options += [*PLANNERS[name], "--baselines" if first else "--no-baselines"]
            options += NARROW_SEARCH * (name == "swm-cem" and run.task != "cube")
        elif kind == "ranking":
            options.append(f"--candidates={self.scale.candidates}")
        elif kind == "geometry" and self.scale.preset == "small":
            options.append("--spacing=5")  # the frameskip, at which these models' velocities are predicted
        where = f"--engine={folder / 'model.wmrt'}", f"--data={data}", f"--out={folder / name}"
        self.once(folder / f"{name}.json", "eval", kind, *where, *options)

    def compare(self, run: Run) -> None:
        """A method against LeWM, and an ablation against PhyLatent, at the same training seed."""
        reference = run._replace(variant=reference_of(run.variant))
        for name in ("swm-cem", "proposal", "ranking"):
            folders = [self.out / str(each) / name for each in (reference, run)]
            if run != reference and all((folder / "results.json").exists() for folder in folders):
                self.once(self.out / str(run) / f"{name}-difference.json", "compare", *folders)

    def complete(self, chosen: list[Run]) -> None:
        for run in chosen:
            self.train(run)
            for name in (*PLANNERS, *DIAGNOSTICS):
                if name not in SLOW_PLANNERS:
                    self.evaluate(run, name)
            self.compare(run)
            self.summarise()

    def complete_planner_table(self, chosen: list[Run]) -> None:
        for name in SLOW_PLANNERS:
            for run in chosen:
                if run.task == "cube" and run.seed in SEEDS[: self.scale.slow_seeds]:
                    self.evaluate(run, name)
                    self.summarise()

    def summarise(self) -> None:
        found = {str(run): figures(self.out / str(run)) for run in runs()}
        lines = ",\n".join(f"{json.dumps(run)}: {json.dumps(each)}" for run, each in found.items() if each)
        with atomic(self.out / "papers.json") as temporary:
            temporary.write_text(f"{{\n{lines}\n}}\n")


def reference_of(variant: str) -> str:
    return "lewm" if variant in METHODS else "phylatent"


def _save(path: Path, result: dict[str, Any]) -> None:
    with atomic(path) as temporary:
        temporary.write_text(json.dumps(result))


def _estimate(value: float | None, interval: list[float] | None = None) -> list[float] | None:
    """A value, then the two ends of its interval over scenarios if it has one."""
    return None if value is None else [round(x, 4) for x in (value, *(interval or ()))]


def _successes(policy: str, results: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for metric, rates in results["metrics"].items():
        for rate in ("success", "success_ex_noop"):
            yield f"{policy} {metric} {rate}", _estimate(rates[rate], rates[f"{rate}_interval"])


def _figures_of(name: str, results: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    if name == "train":
        yield "steps", results["steps"]
    elif name in PLANNERS:
        yield "scenarios", [results["scenarios"], results["scenarios_ex_noop"]]
        for policy, rates in ({name: results} | results["baselines"]).items():
            yield from _successes(policy, rates)
    elif name == "ranking":
        for part, rho in results["ranking"].items():
            yield f"ranking {part}", _estimate(rho["mean"], rho["mean_interval"])
    elif name == "collapse":
        for test in ("invariance", "identifiability", "counterfactual"):
            yield test, _estimate(results[test], results.get(f"{test}_interval"))
    elif name == "geometry":
        straight = results["straightness"]
        yield "straightness", _estimate(straight["mean"], straight["mean_interval"])
        yield "effective_rank", _estimate(results["effective_rank"])
    elif name.endswith("-difference"):
        end = "_ex_noop" if results["of"] == "success" else ""
        for metric, gap in results["comparisons"][0]["metrics"].items():
            yield f"{name} {metric}", _estimate(gap[f"difference{end}"], gap[f"interval{end}"])


def figures(folder: Path) -> dict[str, Any]:
    """What the tables need of one run's finished commands."""
    return {
        key: value
        for path in sorted(folder.glob("*.json"))
        for key, value in _figures_of(path.stem, json.loads(path.read_text()))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the folder for data, models and results")
    parser.add_argument("--scale", choices=SCALES, default="small")
    parser.add_argument(
        "--only", nargs="+", default=["*"], help="runs as TASK/VARIANT/SEED, as in 'cube/*/0'"
    )
    parser.add_argument("--threads", type=int, help="run in one process, with this many threads")
    options = parser.parse_args()
    chosen = [run for run in runs() if any(Path(str(run)).match(pattern) for pattern in options.only)]
    chosen = [run for run in chosen if run.task in SCALES[options.scale].data]
    if not chosen:
        parser.error(f"--only matches no run. Choose from: {', '.join(map(str, runs()))}")
    study = Study(SCALES[options.scale], expand(options.out) / options.scale, options.threads)
    for seed in SEEDS:
        study.complete([run for run in chosen if run.seed == seed])
        study.complete_planner_table([run for run in chosen if run.seed == seed])
    print(study.out / "papers.json")


if __name__ == "__main__":
    main()
