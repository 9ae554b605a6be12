"""The ViT in PyTorch."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wmrt.model.folding import Affine, Folded, chain, under
from wmrt.model.layers import attend
from wmrt.spec import ENCODER_EPS, PIXEL_MEAN, PIXEL_STD, Architecture


class PatchEmbedding(nn.Module):
    """Normalised pixels, (B, H, W, 3), to a CLS token and patch tokens with positions added."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.patch_size = arch.patch_size
        self.project = nn.Linear(arch.patch_size**2 * 3, arch.encoder_width)
        self.cls = nn.Parameter(nn.init.trunc_normal_(torch.empty(1, 1, arch.encoder_width), std=0.02))
        self.positions = nn.Parameter(
            nn.init.trunc_normal_(torch.empty(1, arch.patches + 1, arch.encoder_width), std=0.02)
        )

    def forward(self, pixels: Tensor) -> Tensor:
        batch, side, patch = len(pixels), pixels.shape[1] // self.patch_size, self.patch_size
        patches = pixels.reshape(batch, side, patch, side, patch * 3).transpose(2, 3)
        tokens = self.project(patches.reshape(batch, side * side, -1))
        return torch.cat([self.cls.expand(batch, -1, -1), tokens], dim=1) + self.positions


class BaseEncoderBlock(nn.Module):
    """Self-attention and an MLP. Each subclass defines `forward`."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        width = arch.encoder_width
        self.heads = arch.encoder_heads
        self.attn_norm = nn.LayerNorm(width, eps=ENCODER_EPS)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width, eps=ENCODER_EPS)
        self.up = nn.Linear(width, arch.encoder_mlp)
        self.down = nn.Linear(arch.encoder_mlp, width)

    def self_attention(self, x: Tensor, cls_only: bool) -> Tensor:
        q, k, v = self.qkv(self.attn_norm(x)).chunk(3, dim=-1)
        if cls_only:
            x, q = x[:, :1], q[:, :1]
        return x + self.out(attend(q, k, v, self.heads))

    def feed_forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class EncoderBlock(BaseEncoderBlock):
    def forward(self, x: Tensor, cls_only: bool = False) -> Tensor:
        return self.feed_forward(self.self_attention(x, cls_only))


def init_vit(module: nn.Module) -> None:
    """The initialisation of a transformers ViT, for `nn.Module.apply`."""
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.02)
        nn.init.zeros_(module.bias)


class Encoder(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch, self.features = arch, arch.encoder_width
        self.embed = PatchEmbedding(arch)
        self.blocks = nn.ModuleList(EncoderBlock(arch) for _ in range(arch.encoder_depth))
        self.norm = nn.LayerNorm(arch.encoder_width, eps=ENCODER_EPS)
        self.apply(init_vit)

    def forward(self, pixels: Tensor, tokens: bool = False) -> tuple[Tensor, Tensor]:
        """Normalised pixels, (B, H, W, 3), to summaries, (B, features), and if asked all the final tokens."""
        x = self.embed(pixels)
        for index, block in enumerate(self.blocks, 1):
            x = block(x, not tokens and index == len(self.blocks))
        x = self.norm(x)
        return x[:, 0], x

    def fold(self) -> tuple[Folded, Affine]:
        """The planning weights, and the map that is still to be applied to their summary."""
        arch, project = self.arch, chain(self.embed.project)
        positions = self.embed.positions.double().clone()
        positions[:, :1] += self.embed.cls
        positions[:, 1:] += project.bias
        mean, std = (torch.tensor(x).double().repeat(arch.patch_size**2) for x in (PIXEL_MEAN, PIXEL_STD))
        folded: Folded = {"gain": 1 / (255 * std), "offset": -mean / std, "embed": project.weight}
        folded["positions"] = positions
        for index, block in enumerate(list(self.blocks)):
            part = dict(block.named_children())
            q, k, v = chain(part["attn_norm"], part["qkv"]).thirds()
            out = chain(part["out"])
            layer: Folded = {
                "q": q.scaled((arch.encoder_width // arch.encoder_heads) ** -0.5),
                "k": k.weight,  # softmax ignores the keys' bias, and passes the values' through
                "v": v.weight,
                "out": Affine(out.weight, v.then(out).bias),
                "up": chain(part["mlp_norm"], part["up"]),
                "down": chain(part["down"]),
            }
            folded |= under(index, layer)
        return folded, chain(self.norm)
