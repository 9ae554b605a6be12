"""Planners at equal success: stable-worldmodel's (SWM's) cheapest setting that succeeds, against wmrt's.

    wmrt train lewm --task tworoom --preset small --out lewm
    wmrt train proposal lewm/ckpt.pt
    python -m bench.planners ckpt.pt

Each side takes the first setting on its ladder that reaches --target on validation episodes. That setting is
then scored on test episodes, and timed. wmrt's twin of SWM's CEM runs SWM's episodes; the time is SWM's own.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch

from bench import fair
from bench.plan import median_seconds
from tests.oracles.swm import swm_lewm, swm_planner
from wmrt import CEM, Planner, SwmCEM
from wmrt.data import open_dataset
from wmrt.data.collect import cached_dataset
from wmrt.evaluate.episodes import Protocol
from wmrt.evaluate.report import percent
from wmrt.evaluate.success import evaluate_success
from wmrt.export import bundle_of
from wmrt.interop.names import to_swm
from wmrt.model.checkpoint import Checkpoint
from wmrt.tools.demo import TEST_EPISODES, TEST_SEED, test_set

SIZES = [(16, 1), (16, 2), (32, 2), (32, 3), (64, 3), (64, 5), (100, 5), (100, 10), (300, 10), (300, 30)]


def ladder(kind, **settings):
    return [kind(samples=n, iterations=i, elites=max(4, n // 10), **settings) for n, i in SIZES]


LADDERS = {
    "SWM": ladder(SwmCEM),
    "wmrt, with no proposal": ladder(CEM),
    "wmrt": [CEM(samples=2, elites=1, iterations=0, proposal=True), *ladder(CEM, proposal=True)],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path, help="with a proposal")
    parser.add_argument("--target", type=float, default=0.97, help="success without no-ops")
    parser.add_argument("--scenarios", type=int, default=300)
    options = parser.parse_args()
    fair.relaunch()
    checkpoint = Checkpoint.load(options.checkpoint)
    spec, planner = (
        checkpoint.spec,
        Planner(bundle_of(checkpoint), backend="cpu", threads=torch.get_num_threads()),
    )
    validation = cached_dataset(spec.task, episodes=TEST_EPISODES, seed=TEST_SEED + 1, pixels=False)
    peer = swm_lewm(spec.architecture, spec.block_dim)
    peer.load_state_dict(to_swm(checkpoint.model, 5))
    images = np.random.default_rng(0).integers(0, 256, (2, *spec.frame_shape), np.uint8)

    def success(solver, data):
        settings = {"protocol": Protocol(final=False), "scenarios": options.scenarios, "baselines": False}
        return evaluate_success(planner.with_solver(solver), data, **settings).results

    for side, solvers in LADDERS.items():
        enough = (
            x for x in solvers if success(x, open_dataset(validation))["success_ex_noop"] >= options.target
        )
        solver = next(enough, solvers[-1])
        results, plan = success(solver, test_set(spec.task)), planner.with_solver(solver).plan
        if side == "SWM":
            plan = swm_planner(peer, "cem", solver.samples, solver.iterations, solver.elites)
        seconds = median_seconds(partial(plan, *images), 51)
        rate = percent(results["success_ex_noop"], results["success_ex_noop_interval"])
        print(f"{side}: {solver}, {rate}, {1000 * seconds:.2f} ms", flush=True)


if __name__ == "__main__":
    main()
