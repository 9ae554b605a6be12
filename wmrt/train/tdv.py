"""TDV-LeWM: a motion encoder reads the change between two frames and predicts the change of latent."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wmrt.model.encoders.vit.module import BaseEncoderBlock, PatchEmbedding, init_vit
from wmrt.model.layers import attend
from wmrt.spec import ENCODER_EPS, Architecture, Count, Side
from wmrt.train.term import Pass, Sizes, Term, Weighted


class TDVSettings(Weighted):
    depth: Count = 12  # the motion encoder's other sizes are the image encoder's
    patch_size: Side | None = None


class MotionBlock(BaseEncoderBlock):
    """Self-attention, cross-attention to the image encoder's tokens, and an MLP."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch)
        width = arch.encoder_width
        self.cross_norm = nn.LayerNorm(width, eps=ENCODER_EPS)
        self.cross_q = nn.Linear(width, width)
        self.cross_kv = nn.Linear(width, 2 * width)
        self.cross_out = nn.Linear(width, width)

    def forward(self, x: Tensor, cls_only: bool, context: Tensor) -> Tensor:
        x = self.self_attention(x, cls_only)
        keys, values = self.cross_kv(context).chunk(2, dim=-1)
        x = x + self.cross_out(attend(self.cross_q(self.cross_norm(x)), keys, values, self.heads))
        return self.feed_forward(x)


class MotionEncoder(nn.Module):
    def __init__(self, arch: Architecture, depth: int) -> None:
        super().__init__()
        width = arch.encoder_width
        self.embed = PatchEmbedding(arch)
        self.blocks = nn.ModuleList(MotionBlock(arch) for _ in range(depth))
        self.norm = nn.LayerNorm(width, eps=ENCODER_EPS)
        self.out = nn.Identity() if width == arch.latent_dim else nn.Linear(width, arch.latent_dim)
        self.apply(init_vit)

    def forward(self, difference: Tensor, context: Tensor) -> Tensor:
        """Frame differences, (B, H, W, 3), and the earlier frames' tokens, to changes of latent, (B, D)."""
        x = self.embed(difference)
        if torch.is_autocast_enabled(x.device.type):  # cast once, not in each block
            context = context.to(torch.get_autocast_dtype(x.device.type))
        for index, block in enumerate(self.blocks, 1):
            x = block(x, index == len(self.blocks), context)
        return self.out(self.norm(x[:, 0]))


class TDV(Term):
    needs_tokens = True

    def __init__(self, settings: TDVSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        patches: dict[str, Any] = {"patch_size": settings.patch_size or sizes.arch.patch_size}
        self.motion = MotionEncoder(Architecture(**sizes.arch.model_dump() | patches), settings.depth)
        self.sensed = (
            nn.Linear(sizes.vector_dim, sizes.arch.latent_dim, bias=False) if sizes.vector_dim else None
        )

    @staticmethod
    def applies(sizes: Sizes) -> bool:
        return bool(sizes.cameras)

    def forward(self, shared: Pass) -> Tensor:
        """Each camera's motion, and the sensors' change, add up to the change of latent."""
        assert shared.tokens is not None
        pixels = shared.pixels if shared.recorded is None else shared.model.normalise(shared.recorded)
        changes = self.motion(pixels.diff(dim=1).flatten(0, -4), shared.tokens[:, :-1].flatten(0, 2))
        change = changes.view(*shared.future.shape[:2], self.sizes.cameras, -1).sum(2)
        if self.sensed:
            change = change + self.sensed(shared.vectors.diff(dim=1))
        return F.mse_loss(shared.latents[:, :-1] + change, shared.future)
