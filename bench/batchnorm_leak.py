"""How much BatchNorm over a whole clip lets later frames reach earlier latents, and whether that matters.

    python -m bench.batchnorm_leak measure CKPT --data DATASET [--batch-size 128]
    python -m bench.batchnorm_leak train TASK SEED --out RUNS

`measure` runs one batch of clips through a trained model, with the batch's statistics as in training, and
with the stored statistics as in planning. A model that had learnt to use the leak would predict worse with
the stored ones. `train` fits the `small` preset as it is, and with statistics that exclude later frames, and
compares their success on the same scenarios.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from wmrt import Planner, SwmCEM
from wmrt.data import open_dataset
from wmrt.data.clips import Clips
from wmrt.data.inputs import Inputs
from wmrt.evaluate.episodes import Protocol
from wmrt.evaluate.report import percent
from wmrt.evaluate.success import evaluate_success
from wmrt.export import bundle_of
from wmrt.interop.checkpoints import load_checkpoint
from wmrt.model.layers import Projector
from wmrt.tools.demo import test_set
from wmrt.train import train


@torch.no_grad()
def measure_leak(options):
    checkpoint = load_checkpoint(options.checkpoint)
    spec, model = checkpoint.spec, checkpoint.model
    dataset = open_dataset(options.data)
    inputs = Inputs(dataset, spec, few=True)
    episodes = np.arange(len(dataset.lengths))
    clips = Clips(inputs, episodes, spec.actions, length=model.arch.window + 1, frameskip=spec.frameskip)
    batch = clips.read(clips.draw(0, 0, options.batch_size))
    frames, vectors, actions = map(torch.from_numpy, batch[:3])
    summaries = torch.cat([model.see(model.normalise(part)).summaries for part in frames.split(2)])

    def predict_clips(summaries):
        latents = model.fuse(summaries, vectors)
        return model.predict(latents[:, :-1], model.action_encoder(actions)), latents[:, 1:]

    stored_loss = F.mse_loss(*predict_clips(summaries))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.train()
    predictions, targets = predict_clips(summaries)
    batch_loss = F.mse_loss(predictions, targets)
    changes = []
    for index in range(min(32, len(summaries))):
        swapped = summaries.clone()
        swapped[index, -1] = summaries[index - 1, -1]
        swapped_predictions, swapped_targets = predict_clips(swapped)
        target_change = swapped_targets[index, -1] - targets[index, -1]
        prediction_change = swapped_predictions[index, -1] - predictions[index, -1]
        changes.append(float(prediction_change.norm() / target_change.norm()))
    print(
        f"Prediction loss: {batch_loss:.5f} with the batch's statistics, {stored_loss:.5f} with the stored."
    )
    print(f"Replacing a clip's last frame moves its prediction {np.mean(changes):.2%} as far as its target.")


def project_causally(self, features):
    """`Projector.forward`, with a clip normalised by the statistics of the batch's first frames alone."""
    hidden = self.up(features)
    if self.norm.training:
        self.norm(hidden[:, 0].detach())  # updates the running statistics
        variance, mean = torch.var_mean(hidden[:, 0], 0, correction=0)
    else:
        variance, mean = self.norm.running_var, self.norm.running_mean
    return self.down(
        F.gelu((hidden - mean) * (variance + self.norm.eps).rsqrt() * self.norm.weight + self.norm.bias)
    )


def compare_training(options):
    planners = {}
    for name, context in (
        ("whole-clip", nullcontext()),
        ("causal", patch.object(Projector, "forward", project_causally)),
    ):
        directory = options.out / f"{options.task}-{name}-{options.seed}"
        if not (directory / "ckpt.pt").exists():
            with context:
                train("lewm", task=options.task, preset="small", seed=options.seed, out=directory)
        solver = SwmCEM(samples=100, iterations=10, elites=10)
        planners[name] = Planner(bundle_of(load_checkpoint(directory)), solver)
    protocol = Protocol(final=False)
    report = evaluate_success(
        planners, test_set(options.task), scenarios=300, protocol=protocol, baselines=False
    )
    for name, results in report.results["planners"].items():
        print(
            options.task,
            options.seed,
            name,
            percent(results["success_ex_noop"], results["success_ex_noop_interval"]),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    measuring = commands.add_parser("measure")
    measuring.add_argument("checkpoint")
    measuring.add_argument("--data", required=True)
    measuring.add_argument("--batch-size", type=int, default=128)
    measuring.set_defaults(run=measure_leak)
    training = commands.add_parser("train")
    training.add_argument("task")
    training.add_argument("seed", type=int)
    training.add_argument("--out", type=Path, required=True)
    training.set_defaults(run=compare_training)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
