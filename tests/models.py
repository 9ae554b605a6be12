"""Small models with every weight randomised, and images to show them."""

from functools import cache

import numpy as np
import torch

from wmrt.export import bundle_of
from wmrt.images import resize
from wmrt.model.checkpoint import Checkpoint
from wmrt.model.heads.module import VALUE_UNIT, heads_of
from wmrt.model.lewm import LeWM
from wmrt.model.randomise import randomise
from wmrt.runtime.bundle import Bundle, Manifest, fingerprint
from wmrt.runtime.solvers import CEM
from wmrt.spec import ActionSpace, Architecture, ProposalSize, ReadoutSpec, Spec, ValueSize, Vector

TINY = {
    **{"image_size": 16, "patch_size": 8, "encoder_width": 16, "encoder_depth": 2, "encoder_heads": 2},
    **{"encoder_mlp": 32, "latent_dim": 16, "projector_hidden": 32, "width": 16, "depth": 2, "heads": 2},
    **{"head_dim": 16, "mlp": 32, "action_hidden": 32},
}
ACTIONS = ActionSpace(mean=(0.1, -0.2), std=(0.5, 0.8), low=(-1, -1), high=(1, 1))
JOINTS = Vector(name="joints", mean=(1, -2, 0.5), std=(2, 0.5, 1))
READOUT = ReadoutSpec(name="place", mean=(100, 50), std=(40, 10), hidden=12, error=(2, 1))
MANY = {"cameras": ("front", "wrist"), "vectors": (JOINTS,)}


def tiny_checkpoint(
    seed=0,
    actions=ACTIONS,
    frameskip=5,
    task=None,
    proposal=False,
    readout=False,
    value=None,
    cameras=("pixels",),
    vectors=(),
    **sizes,
):
    """`value` is about what the value head says of any goal, in blocks."""
    spec = Spec(
        architecture=Architecture(**TINY | sizes),
        cameras=cameras,
        vectors=vectors,
        frameskip=frameskip,
        actions=actions,
        task=task,
        proposal=ProposalSize(hidden=24, depth=3, horizon=6) if proposal else None,
        readout=READOUT if readout else None,
        value=None if value is None else ValueSize(hidden=20, proposal=ProposalSize(hidden=12, horizon=4)),
    )
    heads = {name: randomise(head, seed) for name, head in heads_of(spec).items()}
    if value is not None:
        heads["value"].out.weight.data *= 0.2
        heads["value"].out.bias.data[:] = value / VALUE_UNIT
    return Checkpoint(spec, randomise(LeWM.of(spec), seed).eval(), **heads)


def unchecked_bundle(checkpoint):
    """With no reference results, which take half a minute at the published size."""
    weights = checkpoint.fold()
    manifest = Manifest(spec=checkpoint.spec, fingerprint=fingerprint(weights), solver=CEM().settings())
    return Bundle(manifest, weights, {})


@cache
def tiny_bundle(**settings):
    return bundle_of(tiny_checkpoint(**settings))


def images(*count, size=16, seed=0):
    """Images that even a random encoder tells apart, (*count, size, size, 3)."""
    return resize(np.random.default_rng(seed).integers(0, 256, (*count, 2, 2, 3), np.uint8), size)


@torch.no_grad()
def plain_costs(checkpoint, frames, goal, actions):
    """Costs by the plain PyTorch model. `actions`, (S, steps, dim), start at the first of `frames`."""
    spec, model = checkpoint.spec, checkpoint.model
    blocks = torch.tensor(spec.actions.normalise(actions)).reshape(len(actions), -1, spec.block_dim)
    observed = model.encode(torch.tensor(frames)).expand(len(actions), -1, -1)
    return (model.rollout(observed, blocks) - model.encode(torch.tensor(goal[None]))).square().sum(-1).numpy()
