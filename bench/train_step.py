"""Training steps a second: wmrt's trainer beside stable-worldmodel's (SWM's) modules, on the paper preset.

    python -m bench.train_step                  # a GPU: batch 128 and bf16; the CPU: batch 4 and fp32

wmrt's rows run its own loader, so they include reading, uploading and normalising uint8 frames. SWM is
given one batch that is already normalised and on the device. Each row is printed as soon as it is measured.
"""

import argparse
import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

import numpy as np
import torch

from bench import fair
from tests.oracles.swm import swm_lewm, swm_module, swm_pixels
from wmrt.data import Dataset, Writer, open_dataset
from wmrt.train.allocator import keeping_memory
from wmrt.train.data import TrainingData
from wmrt.train.objective import Objective
from wmrt.train.parallel import pick_device
from wmrt.train.presets import preset_recipe
from wmrt.train.recipe import Recipe
from wmrt.train.step import TrainStep
from wmrt.train.validator import Validator

Step = Callable[[], None]


def synthetic_dataset(path: Path) -> Dataset:
    """Episodes of a square that the actions move over a noisy background."""
    rng = np.random.default_rng(0)
    background = rng.integers(0, 128, (224, 224, 3), np.uint8)
    with Writer(path, compress=False) as writer:
        for _ in range(16):
            actions = rng.normal(size=(64, 2))
            places = (rng.uniform(0, 192, 2) + 4 * (actions.cumsum(0) - actions)) % 192
            frames = np.repeat(background[None], len(places), axis=0)
            for frame, (y, x) in zip(frames, places.astype(int), strict=True):
                frame[y : y + 32, x : x + 32] = 255
            writer.add({"pixels": frames, "action": actions, "state": places})
    return open_dataset(path)


def swm_step(recipe: Recipe, data: TrainingData, device: torch.device) -> Step:
    """A step as le-wm takes it: eager modules under autocast, clipping, and PyTorch's default AdamW."""
    model = swm_lewm(recipe.model, data.spec.block_dim).to(device).train()
    sigreg = swm_module("wm.loss").SIGReg().to(device)
    optimiser = torch.optim.AdamW(model.parameters(), 5e-5, weight_decay=1e-3)
    batch = data.training.read(data.training.draw(0, 0, recipe.batch_size))
    pixels, actions = swm_pixels(batch.frames).contiguous().to(device), torch.tensor(batch.actions).to(device)

    def step() -> None:
        optimiser.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            encoded = model.encode({"pixels": pixels, "action": actions})
            latents = encoded["emb"]
            predicted = model.predict(latents[:, :-1], encoded["act_emb"])
            loss = (predicted - latents[:, 1:]).pow(2).mean() + 0.09 * sigreg(latents.transpose(0, 1))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()

    return step


def wmrt_step(recipe: Recipe, data: TrainingData, device: torch.device) -> tuple[Step, TrainStep]:
    train_step = TrainStep(Objective(recipe, data.sizes), recipe, device)
    inputs = enumerate(data.inputs(data.training, train_step.objective, recipe.seed, count()))
    return lambda: train_step(*next(inputs)), train_step


def seconds(step: Step, steps: int, device: torch.device) -> float:
    began = time.perf_counter()
    for _ in range(steps):
        step()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began


def measure(name: str, step: Step, steps: int, device: torch.device, peer: float | None = None) -> float:
    """Print and return the median steps a second of three rounds."""
    cuda = device.type == "cuda"
    warm_up = seconds(step, 6 if cuda else 1, device)
    rate = statistics.median(steps / seconds(step, steps, device) for _ in range(3))
    line = f"{name:44} {rate:7.2f} steps/s {1000 / rate:8.1f} ms   warm-up {warm_up:5.1f} s"
    line += f"   peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB" if cuda else ""
    print(line + (f"   {rate / peer:.2f}× SWM" if peer else ""), flush=True)
    return rate


def print_kernels(step: Step, device: torch.device) -> None:
    cuda = device.type == "cuda"
    activity = torch.profiler.ProfilerActivity.CUDA if cuda else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        seconds(step, 2, device)
    costs = [
        (event.self_device_time_total if cuda else event.self_cpu_time_total, event.count, event.key)
        for event in profile.key_averages()
    ]
    for microseconds, calls, name in sorted(costs, reverse=True)[:25]:
        print(f"    {microseconds / 2000:7.2f} ms {calls // 2:5d}× {name[:100]}", flush=True)


def release(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--steps", type=int, help="steps in each of three timed rounds")
    parser.add_argument("--methods", nargs="+", default=["lewm"], help="SWM's row is always LeWM")
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--profile", action="store_true", help="list the costliest kernels at the end")
    options = parser.parse_args()
    fair.relaunch()
    device = pick_device()
    cuda = device.type == "cuda"
    batch, steps = options.batch or (128 if cuda else 4), options.steps or (10 if cuda else 2)
    where = torch.cuda.get_device_name() if cuda else f"{torch.get_num_threads()} CPU threads"
    print(f"{where}, torch {torch.__version__}, batch {batch}", flush=True)
    shared = {"batch_size": batch, "steps": 1000, "optimiser.span": 1.0, "psg.column": "state"}
    shared["run"] = {"compile": False if options.no_compile else "auto", "calibration_batches": 2}
    shared["run.validation_batches"] = 1

    with tempfile.TemporaryDirectory() as folder, synthetic_dataset(Path(folder) / "data.h5") as dataset:
        recipe = preset_recipe("lewm", "paper").changed(shared)
        peer = measure(
            "SWM lewm", swm_step(recipe, TrainingData(dataset, recipe, device), device), steps, device
        )
        for method in options.methods:
            # With and without the graph, the seeds are the same, so the losses must agree.
            for graph in (False, True) if cuda and method == "lewm" else (True,):
                step = train_step = None
                release(device)
                recipe = preset_recipe(method, "paper").changed(shared | {"run.cuda_graph": graph})
                data = TrainingData(dataset, recipe, device)
                step, train_step = wmrt_step(recipe, data, device)
                used = {
                    "bf16": train_step.bf16,
                    "compiled": train_step.compiled,
                    "CUDA graph": train_step.graphed,
                }
                used["recomputed"] = train_step.recomputed
                name = ", ".join([f"wmrt {method}", *(feature for feature, on in used.items() if on)])
                with keeping_memory():  # as the training loop does
                    measure(name, step, steps, device, peer if method == "lewm" else None)
                losses = train_step.drain()
                judge = Validator(train_step, data)
                judge.refresh()
                losses["validation"] = judge.measure()["validation/loss"]
                print("    mean", ", ".join(f"{key} {x:.4f}" for key, x in losses.items()), flush=True)
        if options.profile:
            print_kernels(step, device)


if __name__ == "__main__":
    main()
