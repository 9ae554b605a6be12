"""What every loss term is given, and what it provides."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from wmrt.model.lewm import LeWM
from wmrt.spec import Architecture, Record


class Weighted(Record):
    """A term's section of the recipe. A weight of 0 switches the term off."""

    weight: NonNegativeFloat = 0.0


def regression(knee: float) -> nn.Module:
    """The mean squared error. With a `knee` above 0 it is smooth L1, which still minds small errors."""
    return nn.SmoothL1Loss(beta=knee) if knee else nn.MSELoss()


class Sizes(NamedTuple):
    arch: Architecture
    block_dim: int
    state_dim: int = 0
    cameras: int = 1
    vector_dim: int = 0


@dataclass(frozen=True)
class Pass:
    """One forward pass over B clips of T + 1 frames, which all terms share."""

    model: LeWM
    recorded: Tensor | None  # the uint8 frames, if `pixels` are augmented
    pixels: Tensor  # (B, T + 1, [cameras,] H, W, 3), normalised
    vectors: Tensor  # (B, T + 1, vector_dim), normalised
    summaries: Tensor  # (B, T + 1, cameras * features)
    tokens: Tensor | None  # (B, T + 1, cameras, N, width): the encoder's final tokens, if a term needs them
    latents: Tensor  # (B, T + 1, D)
    sighted: Tensor | None  # (B, T + 1, D): the latents from the cameras alone, where there are sensors too
    actions: Tensor  # (B, T, block_dim), normalised
    embedded: Tensor  # (B, T, D): the actions' embeddings
    predicted: Tensor  # (B, T, D)
    states: Tensor  # (B, T + 1, state_dim), normalised

    @property
    def future(self) -> Tensor:
        """The latents that `predicted` should match."""
        return self.latents[:, 1:]


class Term(nn.Module):
    """One loss, with any heads that only training uses. `forward(shared, **noise)` gives a scalar."""

    needs_tokens: ClassVar[bool] = False

    def __init__(self, settings: Weighted, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes

    @staticmethod
    def applies(sizes: Sizes) -> bool:
        """Whether it means anything for a model of these inputs."""
        return True

    def draw(self, generator: torch.Generator, batch: int) -> dict[str, Tensor]:
        """A step's noise for the global batch. Every process draws the same, and takes its share."""
        return {}
