"""A whole plan, two 224 px images in and actions out, beside stable-worldmodel's (SWM's) solver.

    python -m bench.plan                 # every GPU backend that loads; with no GPU, the CPU's two precisions
    python -m bench.plan --backends cpu --threads 1

Both sides have the same weights, at the published size, and the same threads. SWM runs as it comes, and tuned
as a careful user would: see `tuned`.
The run fails if SWM does not load, or if a backend's costs are not SWM's.
"""

import argparse
import json
import traceback
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import wmrt
from bench import fair
from tests.oracles.swm import swm_costs, swm_lewm, swm_planner
from wmrt.cores import cores
from wmrt.export import bundle_of
from wmrt.images import resize
from wmrt.interop.names import from_swm
from wmrt.model.checkpoint import Checkpoint
from wmrt.model.graphs import Network, onnx_model
from wmrt.model.randomise import randomise
from wmrt.network.onnx_ops import OnnxOps
from wmrt.runtime.backends import BACKENDS, why_unavailable
from wmrt.runtime.bundle import Bundle
from wmrt.runtime.parity import LIMITS
from wmrt.spec import ActionSpace, Spec
from wmrt.tools.bench import Sweep, summarise
from wmrt.tools.doctor import processor

SPEC = Spec(actions=ActionSpace(mean=(0, 0), std=(1, 1), low=(-3, -3), high=(3, 3)))


def rollout_flops(bundle: Bundle, horizon: int) -> int:
    """Of the matrix products for one candidate."""
    model = onnx_model(Network("rollout", 1, horizon), SPEC, OnnxOps(bundle.weights))
    return sum(
        2 * bundle.weights[node.input[1]].size for node in model.graph.node if node.op_type == "MatMul"
    )


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = perf_counter()
        work()
        times.append(perf_counter() - began)
    return float(np.median(times))


def matmul_rates(device: str) -> dict[str, float]:
    """GFLOP/s of a large product. SWM runs on torch's."""
    if device == "cuda":
        a = torch.randn(8192, 8192, device=device, dtype=torch.float16)
        seconds = median_seconds(lambda: [a @ a for _ in range(10)][-1][0, 0].item(), 5)
        return {"fp16": 20 * 8192**3 / seconds / 1e9}
    x, y = torch.randn(2, 2048, 2048)
    products = {"torch sgemm": lambda: x @ y, "NumPy sgemm": lambda: x.numpy() @ y.numpy()}
    with threadpool_limits(torch.get_num_threads()):
        return {name: 2 * 2048**3 / median_seconds(work, 5) / 1e9 for name, work in products.items()}


def tuned(peer: Any, on_gpu: bool) -> Any:
    """SWM's model with its predictor compiled, and on a GPU in fp16 as CUDA graphs.

    It already encodes each image once a plan, so there is no more to cache.
    """
    model = deepcopy(peer)
    options = {"triton.cudagraphs": True} if on_gpu else {"freezing": True}
    compiled = torch.compile(model.predict, dynamic=False, options=options)

    def predict(latents: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", torch.float16, enabled=on_gpu):
            return compiled(latents, actions.contiguous()).float().clone()

    model.predict = predict
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backends", nargs="+", default=[])
    parser.add_argument("--precisions", nargs="+", default=[])
    parser.add_argument("--threads", type=int, default=cores())
    parser.add_argument("--json", type=Path, help="write the rows here too")
    options = parser.parse_args()
    fair.relaunch()
    on_gpu = options.backends != ["cpu"] and not why_unavailable("torch")
    device = "cuda" if on_gpu else "cpu"
    torch.set_num_threads(options.threads)

    arch, rng = SPEC.architecture, np.random.default_rng(0)
    peer = randomise(swm_lewm(arch, SPEC.block_dim))
    model = from_swm(peer.state_dict(), Path("SWM"), arch.encoder_heads, arch.heads)
    bundle = bundle_of(Checkpoint(SPEC, model))
    obs, goal = resize(rng.integers(0, 256, (2, 100, 3, 3, 3), np.uint8), arch.image_size)
    candidates = rng.standard_normal((64, 5, SPEC.block_dim), np.float32)
    costs = swm_costs(peer, obs[:1], goal[0], candidates)

    machine = torch.cuda.get_device_name() if on_gpu else f"{processor()}, {options.threads} threads"
    rates, flops = matmul_rates(device), rollout_flops(bundle, 5)
    peak = max(rates.values())
    print(
        f"{machine}; torch {torch.__version__}",
        *(f"{k} {x:,.0f} GFLOP/s" for k, x in rates.items()),
        sep="; ",
    )
    print(f"{flops / 1e6:.1f} MFLOP a candidate; rates leave out the encoder's work", flush=True)

    rows: list[dict[str, Any]] = []
    plans: list[Callable[[], object]] = []

    def report(row: dict[str, Any], seconds: Sequence[float]) -> None:
        row |= summarise(np.array(seconds), row["envs"])
        each = row["p50_ms"] / row["envs"]
        line = f"{row['backend']:16} {row['solver']:14} {row['envs']:3} env  {each:9.2f} ms each"
        if "cost_error" in row:
            plain, best = (peer["p50_ms"] / each for peer in rows[:2])
            rate = row["rollouts"] * flops / each / 1e6
            line += f"  {plain:6.2f}× SWM  {best:6.2f}× tuned  {rate:9,.0f} GFLOP/s ({rate / peak:4.0%})"
            line += f"  costs within {row['cost_error']:.0e}"
        print(line, flush=True)
        if options.json:
            options.json.write_text(json.dumps({"machine": machine, "gflops": rates, "rows": rows}, indent=1))

    def enter(plan: Callable[[], object], **row: Any) -> None:
        """A GPU's row is timed at once. A CPU's rows take turns later, since its speed drifts."""
        rows.append(row)
        if on_gpu:
            plan()
            report(row, [median_seconds(plan, 1) for _ in range(9)])
        else:
            plans.append(plan)

    for name, model in (("SWM", peer), ("SWM tuned", tuned(peer, on_gpu))):
        swm_planner(model, iterations=3, device=device)(obs[0], goal[0])  # warm-up
        plan = partial(swm_planner(model, device=device), obs[0], goal[0])
        enter(plan, backend=name, solver="cem 300 × 30", envs=1)

    def measure(backend: str, precision: str) -> None:
        planner = wmrt.Planner(bundle, backend=backend, threads=options.threads, precision=precision)
        error = float(abs(planner.costs(obs[0], goal[0], candidates.reshape(64, -1, 2)) / costs - 1).max())
        if not error <= LIMITS[precision].error:
            raise wmrt.Error(f"Its costs differ from SWM's by {error:.1e}.")
        for solver, envs in cases:
            (own := planner.with_solver(solver)).prepare(envs)
            row = {"solver": str(solver), "envs": envs, "rollouts": solver.rollouts, "cost_error": error}
            enter(partial(own.plan, obs[:envs], goal[:envs]), backend=f"{backend} {precision}", **row)

    cases = [(wmrt.CEM(), 1), (wmrt.ICEM(), 1), *[(wmrt.ICEM(), 100), (wmrt.CEM(), 100)] * on_gpu]
    runners = Sweep([], options.backends, options.precisions).runners()
    failed = []
    for backend, precision in sorted(runners, key=lambda each: on_gpu and each[1] != "fp16"):
        if BACKENDS[backend].on_gpu != on_gpu:
            continue
        if reason := why_unavailable(backend, precision):
            print(f"{backend} {precision} skipped: {reason}", flush=True)
            continue
        try:
            measure(backend, precision)
        except Exception:  # the other backends still get their turn
            traceback.print_exc()
            failed.append(f"{backend} {precision}")
    turns = [[median_seconds(plan, 1) for plan in plans] for _ in range(3)]
    for row, *seconds in zip(rows, *turns, strict=False):
        report(row, seconds)
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
