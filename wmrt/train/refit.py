"""A run's last stage: the predictor alone, on the frozen encoder's latents, where a step costs far less."""

import numpy as np
import torch
from torch import Tensor, nn

from wmrt.data import Dataset
from wmrt.data.clips import action_blocks, finite_run
from wmrt.model.checkpoint import Checkpoint
from wmrt.model.layers import quick_products
from wmrt.train.heads import Frozen
from wmrt.train.loop import Progress
from wmrt.train.objective import seed_for
from wmrt.train.recipe import Recipe
from wmrt.train.term import regression


def refitted(
    checkpoint: Checkpoint, dataset: Dataset, recipe: Recipe, device: str | None, progress: Progress | None
) -> Checkpoint:
    """`checkpoint`, whose predictor is fitted in place to its own rollouts."""
    spec, model, blocks = checkpoint.spec, checkpoint.model, recipe.refit.blocks
    actions = spec.actions.normalise(dataset.sound_actions)
    frozen = Frozen(
        checkpoint,
        dataset,
        1,
        recipe.refit.steps,
        seed=recipe.seed,
        device=device,
        progress=progress,
        calibrate=False,
    )
    window, rng = spec.architecture.window, np.random.default_rng(seed_for(recipe.seed, "refit"))
    span = (window - 1 + blocks) * spec.frameskip
    starts = dataset.pictured(span, frozen.episodes)
    if not len(starts := starts[finite_run(actions, starts, span)]):
        return (
            checkpoint  # the episodes are too short for rollouts, and the predictor stays as it was trained
        )

    error = regression(recipe.refit.knee)

    def loss(count: int) -> Tensor:
        rows, seen = rng.choice(starts, count), int(rng.integers(1, window + 1))
        places = np.searchsorted(frozen.rows, rows[:, None] + spec.frameskip * np.arange(seen + blocks))
        latents = frozen.latents[torch.from_numpy(places)]
        taken = torch.from_numpy(action_blocks(actions, rows, seen - 1 + blocks, spec.frameskip))
        with quick_products(model.predictor.residual):
            path = model.path(latents[:, :seen], taken)
        return error(path, latents[:, seen:])

    frozen.fit(
        nn.ModuleList([model.action_encoder, model.predictor, model.pred_proj]), loss, bool(recipe.init)
    )
    return checkpoint
