"""The planning heads in PyTorch. Each is built from the spec, and folds its own weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wmrt.model.folding import Affine, Folded, chain, under
from wmrt.spec import ProposalSize, ReadoutSpec, Spec, ValueSize

GAP_GAIN = 3  # near a goal, the gap is small beside the latents themselves
VALUE_UNIT = 5  # blocks
FAR, SWITCH = 5, 4.0  # the value at which the two proposals count alike, and how sharply that changes


class Proposal(nn.Module):
    """A goal-conditioned action head, which gives the search its starting point."""

    def __init__(self, size: ProposalSize, latent_dim: int, block_dim: int) -> None:
        super().__init__()
        self.size = size
        inputs = [3 * latent_dim] + [size.hidden] * (size.depth - 1)
        self.layers = nn.ModuleList(nn.Linear(width, size.hidden) for width in inputs)
        self.horizons = nn.Parameter(0.1 * torch.randn(size.horizon, size.hidden))
        self.out = nn.Linear(size.hidden, size.horizon * block_dim)

    def forward(self, latent: Tensor, goal: Tensor, horizon: Tensor | int) -> Tensor:
        """Normalised actions, (B, size.horizon, block_dim), whose first `horizon` blocks lead to `goal`.

        `horizon` is from 1 to `size.horizon`: one number, or one a row.
        """
        first, *others = self.layers
        hidden = F.gelu(first(torch.cat([latent, goal, goal - latent], dim=-1)) + self.horizons[horizon - 1])
        for layer in others:
            hidden = F.gelu(layer(hidden))
        return self.out(hidden).unflatten(-1, (self.size.horizon, -1))

    def fold(self) -> Folded:
        first, *rest = map(chain, self.layers)
        now, goal, gap = first.weight.chunk(3)
        folded: Folded = {"now": now - gap, "goal": goal + gap, "out": chain(self.out)}
        folded |= {f"horizon.{n}": row + first.bias for n, row in enumerate(self.horizons, 1)}
        return folded | {str(index): layer for index, layer in enumerate(rest, 1)}


class Readout(nn.Module):
    """From a latent to a normalised state, for costs in the data's own units."""

    def __init__(self, spec: ReadoutSpec, latent_dim: int) -> None:
        super().__init__()
        self.first = nn.Linear(latent_dim, spec.hidden)
        self.up = nn.Linear(spec.hidden, spec.hidden)
        self.down = nn.Linear(spec.hidden, spec.dim)

    def forward(self, latents: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(F.gelu(self.first(latents)))))

    def fold(self) -> Folded:
        return {name: chain(layer) for name, layer in self.named_children()}


class Value(nn.Module):
    """From a latent and a goal's to the discounted number of blocks that it takes to get there.

    It holds the proposal for far goals. One network for both would be less exact for near ones.
    """

    def __init__(self, size: ValueSize, latent_dim: int, block_dim: int) -> None:
        super().__init__()
        self.size = size
        inputs = [3 * latent_dim] + [size.hidden] * (size.depth - 1)
        self.layers = nn.ModuleList(nn.Linear(width, size.hidden) for width in inputs)
        self.out = nn.Linear(size.hidden, 1)
        self.proposal = Proposal(size.proposal, latent_dim, block_dim)

    def forward(self, latent: Tensor, goal: Tensor) -> Tensor:
        latent, goal = torch.broadcast_tensors(latent, goal)
        hidden = torch.cat([latent, goal, GAP_GAIN * (goal - latent)], dim=-1)
        for layer in self.layers:
            hidden = F.silu(layer(hidden))
        return VALUE_UNIT * self.out(hidden).float().squeeze(-1)

    def far(self, latent: Tensor, goal: Tensor) -> Tensor:
        """The share of a proposed plan that comes from this head's own proposal."""
        return torch.sigmoid(SWITCH * (self(latent, goal) - FAR))

    def fold(self) -> Folded:
        first, *rest = map(chain, self.layers)
        now, goal, gap = first.weight.chunk(3)
        folded: Folded = {"now": Affine(now - GAP_GAIN * gap, first.bias), "goal": goal + GAP_GAIN * gap}
        folded["out"] = chain(self.out).scaled(VALUE_UNIT)
        folded["far"] = Affine(*(torch.tensor(x) for x in ([[SWITCH]], [-SWITCH * FAR])))
        folded |= under("proposal", self.proposal.fold())
        return folded | {str(index): layer for index, layer in enumerate(rest, 1)}


Head = Proposal | Readout | Value


def heads_of(spec: Spec) -> dict[str, Head]:
    """A fresh module for each head that the spec describes, under the spec's name for it."""
    heads: dict[str, Head] = {}
    if spec.proposal:
        heads["proposal"] = Proposal(spec.proposal, spec.architecture.latent_dim, spec.block_dim)
    if spec.readout:
        heads["readout"] = Readout(spec.readout, spec.architecture.latent_dim)
    if spec.value:
        heads["value"] = Value(spec.value, spec.architecture.latent_dim, spec.block_dim)
    return heads
