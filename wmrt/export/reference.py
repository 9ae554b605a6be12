"""Inputs like the planner's own, and what the plain PyTorch model makes of them.

| Name | Shape | Holds |
|---|---|---|
| frames, vectors, sensed; encoded | (4, ...); (4, D) | made-up inputs of the encoder, and their latents |
| latents | (scenes, 2, D) | each scene's start and goal |
| actions, costs | (scenes, 2, S, T, A), (scenes, 2, S) | candidates from early and late in a search |
| proposals | (scenes, T, A) | the proposal's plans, where there is one |
| states | (scenes, W) | the readout of each start, where there is one |
| values | (scenes,) | the blocks from each start to its goal, where there is a value head |

A bundle is shared with others, so it never holds a frame of the user's data.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from wmrt.data import Dataset
from wmrt.data.inputs import Inputs
from wmrt.images import resize
from wmrt.model.checkpoint import Checkpoint
from wmrt.model.graphs import ENCODER, Network
from wmrt.runtime.backends.base import Backend
from wmrt.runtime.bundle import REFERENCE_HORIZON as HORIZON
from wmrt.runtime.search import block_bounds
from wmrt.spec import Spec

SAMPLES = 300
LATE = 8  # iterations
SCENES = 4


def _made_up(spec: Spec, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Four very unlike observations. The last, if it can, gives the cameras alone."""
    size, cameras = spec.architecture.image_size, len(spec.cameras)
    patterns = [
        resize(rng.integers(0, 256, (cameras, side, side, 3), np.uint8), size) for side in (2, 5, 3, 16)
    ]
    return {
        "frames": np.reshape(patterns, (4, *spec.frame_shape)),
        "vectors": rng.standard_normal((4, spec.vector_dim), np.float32),
        "sensed": np.array([[1], [1], [1], [0]], np.float32),
    }


def _scenes(checkpoint: Checkpoint, dataset: Dataset, rng: np.random.Generator) -> Tensor:
    span = min(HORIZON * checkpoint.spec.frameskip, int(dataset.lengths.max()) - 1)
    span -= span % dataset.stride
    rows = rng.choice(dataset.pictured(span), SCENES)[:, None] + (0, span)
    frames, vectors = Inputs(dataset, checkpoint.spec, few=True).read(rows)
    return checkpoint.model.encode(torch.tensor(frames), torch.tensor(vectors).nan_to_num())


def _imagined(checkpoint: Checkpoint, rng: np.random.Generator) -> Tensor:
    """Starts, and goals within reach of them, that the model itself predicts.

    A trained encoder sends made-up images far from any real latent. Training shapes real ones as N(0, 1).
    """
    spec, bounds = checkpoint.spec, block_bounds(checkpoint.spec, "true")[:2]
    path = [torch.tensor(rng.standard_normal((SCENES, spec.architecture.latent_dim), np.float32))]
    for _ in range(2):
        drift = np.tile(rng.standard_normal((SCENES, 1, spec.actions.dim)), spec.frameskip)
        blocks = (drift / 2 + rng.standard_normal((SCENES, HORIZON, spec.block_dim))).clip(*bounds)
        path.append(checkpoint.model.rollout(path[-1][:, None], torch.tensor(blocks, dtype=torch.float32)))
    return torch.stack(path[1:], 1)


def _candidates(backend: Backend, scene: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draws from a search's first distribution, and from the one that it has after `LATE` iterations."""
    bounds = block_bounds(backend.spec, "true")[:2]

    def draw(mean: np.ndarray | float, std: np.ndarray | float, samples: int) -> np.ndarray:
        noise = rng.standard_normal((samples, HORIZON, backend.spec.block_dim))
        return (mean + std * noise).clip(*bounds).astype(np.float32)

    early = elites = draw(0, 1, SAMPLES)
    for _ in range(LATE):
        actions = draw(elites.mean(0), elites.std(0, ddof=1), SAMPLES // 3)
        starts = scene[None, :1].repeat(len(actions), 0)
        predicted = backend.run(Network("rollout", 1, HORIZON), starts, actions)[:, -1]
        elites = actions[np.square(predicted - scene[1]).sum(-1).argsort()[: len(actions) // 5]]
    return np.stack([early, draw(elites.mean(0), elites.std(0, ddof=1), SAMPLES)])


@torch.no_grad()
def reference_of(checkpoint: Checkpoint, backend: Backend, dataset: Dataset | None) -> dict[str, np.ndarray]:
    """Scenes come from `dataset`, or else from the model. `backend` only steers the search."""
    spec, model, rng = checkpoint.spec, checkpoint.model, np.random.default_rng(0)
    made_up = _made_up(spec, rng)
    frames = torch.tensor(made_up["frames"])
    encoded = model.encode(frames, torch.tensor(made_up["vectors"]))
    if model.camera_projector:
        encoded[-1] = model.encode(frames)[-1]
    if dataset is not None and (dataset.cameras or not spec.cameras):
        latents = _scenes(checkpoint, dataset, rng)
    else:
        latents = _imagined(checkpoint, rng)
    actions = np.stack([_candidates(backend, scene, rng) for scene in latents.numpy()])
    costs = [
        (model.rollout(scene[:1].expand(SAMPLES, 1, -1), torch.tensor(phase)) - scene[1]).square().sum(-1)
        for scene, phases in zip(latents, actions, strict=True)
        for phase in phases
    ]
    results = {"encoded": encoded, "latents": latents, "costs": torch.stack(costs).reshape(actions.shape[:3])}
    if head := checkpoint.proposal:
        plans = head(latents[:, 0], latents[:, 1], min(HORIZON, head.size.horizon))
        results["proposals"] = F.pad(plans, (0, 0, 0, HORIZON - head.size.horizon))
        if value := checkpoint.value:
            longest, ends = value.size.proposal.horizon, latents.unbind(1)
            far = F.pad(value.proposal(*ends, longest), (0, 0, 0, HORIZON - longest))
            results["proposals"] = results["proposals"].lerp(far, value.far(*ends)[:, None, None])
    if checkpoint.readout:
        results["states"] = checkpoint.readout(latents[:, 0])
    if checkpoint.value:
        results["values"] = checkpoint.value(latents[:, 0], latents[:, 1])
    inputs = {name: made_up[name] for name in ENCODER.inputs(spec)}
    return inputs | {"actions": actions} | {name: each.numpy().copy() for name, each in results.items()}
