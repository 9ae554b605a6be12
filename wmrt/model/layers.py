"""Small modules that several parts of a model share."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wmrt.model.folding import Affine, Folded, chain
from wmrt.spec import PIXEL_MEAN, PIXEL_STD, Architecture

_NORMS = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm, "none": nn.Identity}


@cache
def has_bf16() -> bool:
    """Whether this processor multiplies bf16 itself, which is then faster than fp32."""
    return bool(torch.cpu._is_avx512_bf16_supported())


def quick_products(wanted: bool = True) -> torch.autocast:
    """A block in which a CPU multiplies in bf16, if that is faster."""
    return torch.autocast("cpu", torch.bfloat16, enabled=wanted and has_bf16())


class PixelNorm(nn.Module):
    """uint8 frames, (..., H, W, 3), to ImageNet-normalised floats in the same layout."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(PIXEL_MEAN), persistent=False)
        self.register_buffer("std", torch.tensor(PIXEL_STD), persistent=False)

    def forward(self, frames: Tensor, gains: Tensor | None = None) -> Tensor:
        """`gains`, (..., 3), change each frame's light, up to white."""
        # Whole rows at a time: broadcasting over an axis of 3 is several times slower.
        rows, width = frames.flatten(-2).to(self.mean.dtype, copy=True), frames.shape[-2]
        if gains is not None:
            rows = rows.mul_(gains.tile(width)[..., None, :]).clamp_(max=255)
        scale, shift = (x.repeat(width) for x in (1 / (255 * self.std), self.mean / self.std))
        return rows.mul_(scale).sub_(shift).view(frames.shape)


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int, causal: bool = False, dropout: float = 0.0) -> Tensor:
    """Multi-head attention over (batch, tokens, heads * head_dim)."""
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal)
    return mixed.transpose(1, 2).flatten(2)


class Projector(nn.Module):
    def __init__(self, inputs: int, arch: Architecture) -> None:
        super().__init__()
        self.up = nn.Linear(inputs, arch.projector_hidden)
        self.norm = _NORMS[arch.projector_norm](arch.projector_hidden)
        self.down = nn.Linear(arch.projector_hidden, arch.latent_dim)

    def forward(self, x: Tensor) -> Tensor:
        hidden = F.gelu(self.norm(self.up(x.flatten(0, -2))))
        return self.down(hidden).unflatten(0, x.shape[:-1])

    def fold(self, *before: nn.Module | Affine) -> Folded:
        """For `feed_forward`, with the maps that come `before` it."""
        if isinstance(self.norm, nn.LayerNorm):
            up: Folded = {"up": chain(*before, self.up), "scale": self.norm.weight, "shift": self.norm.bias}
        else:
            up = {"up": chain(*before, self.up, self.norm)}
        return up | {"down": chain(self.down)}
