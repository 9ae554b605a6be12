"""The keypoint encoder in PyTorch: convolutions, then a spatial soft-argmax of each heat map."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wmrt.model.folding import Affine, Folded, chain
from wmrt.model.layers import has_bf16
from wmrt.spec import PIXEL_MEAN, PIXEL_STD, Architecture


class Encoder(nn.Module):
    grid: Tensor  # (2, patches): each cell's x and y, from −1 to 1

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        width, self.features = arch.encoder_width, arch.encoder_mlp
        self.layers = nn.ModuleList([nn.Conv2d(3, width, arch.patch_size, arch.patch_size)])
        for outputs in [width] * (arch.encoder_depth - 1) + [arch.keypoints]:
            self.layers.append(nn.Conv2d(width, outputs, 3, padding=1))
        self.mix = nn.Linear(2 * arch.keypoints, self.features)
        for weight in (each for each in self.parameters() if each.ndim > 1):
            nn.init.kaiming_normal_(weight)
        steps = torch.linspace(-1, 1, arch.image_size // arch.patch_size)
        grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy")).flatten(1)
        self.register_buffer("grid", grid, persistent=False)

    def forward(self, pixels: Tensor, tokens: bool = False) -> tuple[Tensor, Tensor]:
        """Normalised pixels, (B, H, W, 3), to features of the keypoints, and the feature map as tokens."""
        x, (*hidden, last) = pixels.permute(0, 3, 1, 2), self.layers
        quick = self.training and x.is_cpu and has_bf16()
        with torch.autocast("cpu", torch.bfloat16) if quick else nullcontext():
            for layer in hidden:
                x = F.relu(layer(x), inplace=True)
            heat = last(x).flatten(2)
        with torch.autocast(heat.device.type, enabled=False):  # places are finer than bf16
            places = self.grid @ heat.contiguous().float().softmax(-1).mT
            summary = F.gelu(self.mix(places.flatten(1)))
        return summary, x.permute(0, 2, 3, 1).flatten(1, 2).to(pixels.dtype) if tokens else x

    def fold(self) -> tuple[Folded, Affine]:
        mean, std = torch.tensor(PIXEL_MEAN).double(), torch.tensor(PIXEL_STD).double()
        folded: Folded = {
            "gain": 1 / (255 * std),
            "offset": -mean / std,
            "x": self.grid[0],
            "y": self.grid[1],
            "mix": chain(self.mix),
        }
        folded |= {str(index): Affine(*layer.parameters()) for index, layer in enumerate(self.layers)}
        return folded, Affine(torch.eye(self.features).double(), torch.zeros(self.features).double())
