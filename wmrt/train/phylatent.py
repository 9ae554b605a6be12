"""PhyLatent's five terms (Zeng, Ren and Song, arXiv:2608.05720). Each loss is a mean over elements."""

import math
from itertools import pairwise
from typing import Annotated, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from wmrt.model.layers import attend
from wmrt.spec import Count, Width
from wmrt.train.parallel import gather, own, processes
from wmrt.train.term import Pass, Sizes, Term, Weighted, regression


def normalised_distance(x: Tensor, y: Tensor) -> Tensor:
    """The paper's d_N."""
    return F.mse_loss(F.normalize(x.float(), dim=-1), F.normalize(y.float(), dim=-1))


def _rms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1) / x.shape[-1] ** 0.5  # unlike sqrt, it has a gradient at 0


def _head(*widths: int) -> nn.Sequential:
    """LayerNorm, then linear layers with GELU between them."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.GELU())]
    return nn.Sequential(nn.LayerNorm(widths[0]), *layers[:-1])


class PSGSettings(Weighted):
    features: bool = False  # ground in the task's features of its state, such as an angle's sine and cosine
    column: str | None = None  # by default, the task's physical target
    linear: bool = False  # with a linear head, distances between latents are distances between states
    knee: NonNegativeFloat = 0.0
    hidden: Width = 512


class PSG(Term):
    """Physical state grounding: one head reads the state from both encoded and predicted latents."""

    def __init__(self, settings: PSGSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        ends = sizes.arch.latent_dim, sizes.state_dim
        self.head = nn.Linear(*ends) if settings.linear else _head(ends[0], settings.hidden, ends[1])
        self.loss = regression(settings.knee)

    def forward(self, shared: Pass) -> Tensor:
        encoded = self.loss(self.head(shared.latents).float(), shared.states)
        return encoded + self.loss(self.head(shared.predicted).float(), shared.states[:, 1:])


class FRASettings(Weighted):
    hidden: Width = 128
    heads: Count = 4


class FRA(Term):
    """Future representation alignment, under a projection and under attention from the action."""

    def __init__(self, settings: FRASettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        width, self.heads = sizes.arch.latent_dim, settings.heads
        self.project = _head(width, settings.hidden, settings.hidden)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.out = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))

    def select(self, latents: Tensor, query: Tensor) -> Tensor:
        keys, values = self.key_value(latents).chunk(2, dim=-1)
        return self.out(attend(query, keys, values, self.heads))

    def forward(self, shared: Pass) -> Tensor:
        query = self.query(shared.embedded.mean(1, keepdim=True))
        with torch.no_grad():
            projected, selected = self.project(shared.future), self.select(shared.future, query)
        projection = normalised_distance(self.project(shared.predicted), projected)
        return projection + normalised_distance(self.select(shared.predicted, query), selected)


class SVICSettings(Weighted):
    brightness: NonNegativeFloat = 0.03  # the largest offsets, in normalised pixels
    colour: NonNegativeFloat = 0.02
    share: Annotated[float, Field(gt=0, le=1)] = 1.0  # of the clips, which are encoded a second time


class SVIC(Term):
    """Static visual invariance: a change of brightness or colour must not move the latent."""

    def __init__(self, settings: SVICSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.settings = settings

    @staticmethod
    def applies(sizes: Sizes) -> bool:
        return bool(sizes.cameras)

    def draw(self, generator: torch.Generator, batch: int) -> dict[str, Tensor]:
        uniform = 2 * torch.rand(batch, self.sizes.arch.window + 1, 4, generator=generator) - 1
        return {
            "offsets": self.settings.brightness * uniform[..., :1] + self.settings.colour * uniform[..., 1:]
        }

    def forward(self, shared: Pass, offsets: Tensor) -> Tensor:
        count = math.ceil(self.settings.share * len(shared.pixels))
        pixels, offsets = shared.pixels[:count], own(offsets)[:count]
        rows = pixels.flatten(-2)  # whole rows of pixels add far faster than triples
        shifted = rows.flatten(2, -2) + offsets.repeat(1, 1, pixels.shape[-2])[:, :, None]
        # The other clips go along, so that BatchNorm has the whole batch.
        summaries = [shared.model.see(shifted.view_as(pixels)).summaries, shared.summaries[count:].detach()]
        latents = shared.model.fuse(torch.cat(summaries), shared.vectors)
        return normalised_distance(latents[:count], shared.latents[:count].detach())


class CASCSettings(Weighted):
    scale: NonNegativeFloat = 0.08  # margin = min(scale × action gap, cap)
    cap: NonNegativeFloat = 1.0
    noise: NonNegativeFloat = 0.1


class CASC(Term):
    """Counterfactual action separation: another clip's actions must lead somewhere else."""

    def __init__(self, settings: CASCSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.settings = settings

    def draw(self, generator: torch.Generator, batch: int) -> dict[str, Tensor]:
        normals = torch.randn(batch, self.sizes.arch.window, self.sizes.block_dim, generator=generator)
        return {"order": torch.randperm(batch, generator=generator), "noise": self.settings.noise * normals}

    def forward(self, shared: Pass, order: Tensor, noise: Tensor) -> Tensor:
        actions = gather(shared.actions)
        others = actions[order] + noise
        gaps = _rms(others - actions)  # (global B, T)
        counted = gaps > gaps.flatten().sort().values[(gaps.numel() - 1) // 2]
        margins = (self.settings.scale * own(gaps)).clamp(max=self.settings.cap)
        branch = shared.model.predict(
            shared.latents[:, :-1], shared.model.action_encoder(own(others)).float()
        )
        shortfalls = F.relu(margins - _rms(branch - shared.predicted.detach()))
        return processes() * (shortfalls * own(counted)).sum() / counted.sum().clamp(min=1)


class LDSettings(Weighted):
    hidden: Width = 768
    sigma_low: PositiveFloat = 0.05
    sigma_high: PositiveFloat = 0.35

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.sigma_low > self.sigma_high:
            raise ValueError("sigma_low is above sigma_high")
        return self


class LD(Term):
    """Latent denoising: the prediction must help to tell a noisy future from its noise."""

    def __init__(self, settings: LDSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.settings, width = settings, sizes.arch.latent_dim
        self.head = _head(3 * width + 1, settings.hidden, settings.hidden, width)

    def draw(self, generator: torch.Generator, batch: int) -> dict[str, Tensor]:
        arch, low, high = self.sizes.arch, self.settings.sigma_low, self.settings.sigma_high
        return {
            "sigma": low + (high - low) * torch.rand(batch, arch.window, 1, generator=generator),
            "noise": torch.randn(batch, arch.window, arch.latent_dim, generator=generator),
        }

    def forward(self, shared: Pass, sigma: Tensor, noise: Tensor) -> Tensor:
        sigma, noise = own(sigma), own(noise)
        noisy = shared.future.detach() + sigma * noise
        return F.mse_loss(
            self.head(torch.cat([noisy, shared.predicted, shared.embedded, sigma], dim=-1)), noise
        )
