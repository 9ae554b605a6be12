"""Time and peak memory of each command and Python entry point, on a small and a large input.

    python -m bench.sweep [WORD ...]      only the cases whose names hold one of the words

Every case has a process of its own. Where stable-worldmodel (SWM) has the feature, it runs too, with the same
weights and cores. Memory is the peak resident size of the largest process, its libraries included.
"""

import argparse
import multiprocessing
import os
import resource
import shlex
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from bench import fair, sweep_calls
from bench.sweep_inputs import make_inputs

# In the folder that `make_inputs` fills. The output of each goes to a new name.
_TRAIN = "train {} --data {}.h5 --preset small --steps 30 --out OUT"
_PROPOSAL = "train proposal small.pt --data {}.h5 --steps 30 --out OUT"
_EVAL = "eval {} --engine shipped.wmrt --data {}.h5 --scenarios {}"
COMMANDS = {
    "--help": "--help",
    "doctor": "doctor",
    "plan: 4 episodes (no arguments)": "plan",
    "plan: 64 episodes": "plan --episodes 64",
    "plan: images, small model": "plan --engine shipped.wmrt --obs 224.png --goal 224.png",
    "plan: 4K images, published, 32 × 1": (
        "plan --engine published.wmrt --obs 4k.jpg --goal 4k.jpg --samples 32 --iterations 1"
    ),
    "collect: 10 episodes, 32 px": "collect tworoom --episodes 10 --size 32 -o OUT.h5",
    "collect: 200 episodes, 32 px": "collect tworoom --episodes 200 --size 32 -o OUT.h5",
    "inspect: 500 episodes": "inspect usual.h5",
    "inspect: 5,000 episodes": "inspect tenfold.h5",
    "inspect: published bundle": "inspect published.wmrt",
    "train lewm: 30 steps, 500 episodes": _TRAIN.format("lewm", "usual"),
    "train lewm: 30 steps, 5,000 episodes": _TRAIN.format("lewm", "tenfold"),
    "train proposal: 30 steps, 500 episodes": _PROPOSAL.format("usual"),
    "train proposal: 30 steps, 5,000 episodes": _PROPOSAL.format("tenfold"),
    "train value: 30 steps, 500 episodes": "train value small.pt --data usual.h5 --steps 30 --out OUT",
    "train readout: 5,000 episodes": (
        "train readout small.pt --data tenfold.h5 --state-column proprio --steps 30 --out OUT"
    ),
    "collect: 10 episodes as LeRobot, 128 px": "collect arm --episodes 10 --size 128 --format lerobot -o OUT",
    "inspect: LeRobot, 30 episodes": "inspect recordings",
    "fit: 30 steps, LeRobot, 30 episodes": "fit --data recordings --steps 30 --out OUT",
    "fit: 30 steps, 5,000 episodes": "fit --data tenfold.h5 --steps 30 --out OUT",
    "eval offline: compact, LeRobot": "eval offline --engine arm/model.wmrt --data recordings",
    "eval offline: published size": "eval offline --engine published.wmrt --data usual.h5",
    "eval robustness: 20 scenarios": _EVAL.format("robustness", "usual", 20),
    "eval success: any goals, 500 scenarios": _EVAL.format("success", "tenfold", 500) + " --goals any",
    "export: small": "export small.pt -o OUT.wmrt",
    "export: published": "export published.pt -o OUT.wmrt",
    "export --to swm: published": "export published.pt --to swm -o OUT",
    "eval noops: 500 episodes": "eval noops --data usual.h5",
    "eval noops: 5,000 episodes": "eval noops --data tenfold.h5",
    **{
        f"eval {kind}: {count:,} scenarios, {episodes} episodes": _EVAL.format(kind, data, count)
        for kind, few, many in (
            ("success", 20, 500),
            ("ranking", 5, 50),
            ("collapse", 50, 500),
            ("geometry", 200, 20_000),
        )
        for count, data, episodes in ((few, "usual", "500"), (many, "tenfold", "5,000"))
    },
    "compare: 2 runs": "compare run run",
    "tune: 4 scenarios": "tune --engine shipped.wmrt --data usual.h5 --scenarios 4 -o OUT.wmrt",
    "bench: the fewest calls": "bench --engine shipped.wmrt --precision fp32 --envs 1 --seconds 0 -o OUT",
}

SECONDS = 4

Figures = tuple[float, float]  # seconds, and MB


def forked(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def peak() -> float:
    return (
        max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        * 1024
        / 1e6
    )


def time_command(line: str) -> Figures:
    arguments = shlex.split(line.replace("OUT", f"out-{os.getpid()}"))
    began = perf_counter()
    plain = os.environ | {"LD_PRELOAD": ""}  # as a user runs it
    done = subprocess.run(
        [sys.executable, "-m", "wmrt", *arguments], capture_output=True, text=True, env=plain
    )
    if done.returncode:
        raise SystemExit(f"wmrt {line}\n{done.stderr}")
    return perf_counter() - began, peak()


def time_call(name: str, side: str) -> Figures:
    """The median of as many calls as begin within `SECONDS`."""
    for stream in (1, 2):  # SWM logs each load and solve
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    call, times = getattr(sweep_calls.CASES[name], side)(), []
    while sum(times) < SECONDS:
        began = perf_counter()
        call()
        times.append(perf_counter() - began)
    return median(times), peak()


def cells(figures: Figures) -> str:
    seconds, memory = figures
    return (f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms") + f" | {memory:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--inputs", type=Path, help="a folder that keeps the inputs between runs")
    options = parser.parse_args()
    fair.relaunch()
    warnings.simplefilter("ignore")

    def chosen(names: Any) -> list[str]:
        return [name for name in names if any(word in name for word in options.words)]

    with tempfile.TemporaryDirectory() as scratch:
        inputs = (options.inputs or Path(scratch, "inputs")).absolute()
        if not inputs.exists():
            forked(make_inputs, inputs)
        for each in inputs.iterdir():
            Path(scratch, each.name).symlink_to(each)
        with chdir(scratch):
            print("| Command | Time | MB |\n|---|--:|--:|")
            for name in chosen(COMMANDS):
                print(f"| {name} | {cells(forked(time_command, COMMANDS[name]))} |", flush=True)
            # wmrt goes first, since a fork holds whatever this process has imported.
            ours = {name: forked(time_call, name, "wmrt") for name in chosen(sweep_calls.CASES)}
            print("\n| Call | Time | MB | SWM's time | SWM's MB | Speed-up |\n|---|--:|--:|--:|--:|--:|")
            for name, figures in ours.items():
                beside = " | | "
                if sweep_calls.CASES[name].swm:
                    sweep_calls.import_swm()
                    theirs = forked(time_call, name, "swm")
                    beside = f"{cells(theirs)} | {theirs[0] / figures[0]:.1f}×"
                print(f"| {name} | {cells(figures)} | {beside} |", flush=True)


if __name__ == "__main__":
    main()
