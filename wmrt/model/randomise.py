"""Models with random weights, for timings and for comparisons that every weight takes part in."""

import torch
from torch import nn

from wmrt.model.checkpoint import Checkpoint
from wmrt.model.lewm import LeWM
from wmrt.spec import ActionSpace, Spec


@torch.no_grad()
def randomise[M: nn.Module](model: M, seed: int = 0) -> M:
    """Redraw every weight and running statistic of `model` in place, and return it.

    A fresh LeWM has zero modulation and unit norms, so most of its weights would not affect a cost.
    """
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim > 1:  # unit gain for products; about unit length for tokens and positions
            fan_in = tensor[0].numel() if name.endswith("weight") else tensor.shape[-1]
            tensor.copy_(noise / fan_in**0.5)
        elif name.endswith(("weight", "running_var")):
            tensor.copy_((0.2 * noise).exp())
        else:
            tensor.copy_(0.1 * noise)
    return model


def random_checkpoint(seed: int = 0) -> Checkpoint:
    """The published architecture, for two action dimensions."""
    spec = Spec(actions=ActionSpace(mean=(0, 0), std=(0.5, 0.5), low=(-1, -1), high=(1, 1)))
    return Checkpoint(spec, randomise(LeWM.of(spec), seed).eval())
