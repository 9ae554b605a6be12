"""The terms of every method: next-latent prediction, SIGReg, and goals from cameras alone."""

from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from wmrt.spec import Width
from wmrt.train.parallel import gather
from wmrt.train.term import Pass, Sizes, Term, Weighted, regression


class PredictionSettings(Weighted):
    weight: NonNegativeFloat = 1.0
    detach_target: bool = False


class Prediction(Term):
    def __init__(self, settings: PredictionSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.detach_target = settings.detach_target

    def forward(self, shared: Pass) -> Tensor:
        return F.mse_loss(shared.predicted, shared.future.detach() if self.detach_target else shared.future)


class CamerasSettings(Weighted):
    weight: PositiveFloat = 1.0
    knee: NonNegativeFloat = 0.0


class Cameras(Term):
    """The cameras alone must give the latent, as far as they show it. A goal then needs no sensor vectors."""

    def __init__(self, settings: CamerasSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.loss = regression(settings.knee)

    @staticmethod
    def applies(sizes: Sizes) -> bool:
        return bool(sizes.cameras and sizes.vector_dim)

    def forward(self, shared: Pass) -> Tensor:
        assert shared.sighted is not None
        return self.loss(shared.sighted, shared.latents.detach())


class SIGRegSettings(Weighted):
    weight: NonNegativeFloat = 0.09
    directions: Width = 1024
    knots: Annotated[int, Field(ge=2, le=256)] = 17


class SIGReg(Term):
    """How far each time step's latents are from N(0, I), by the Epps–Pulley test along random directions."""

    knots: Tensor
    normal: Tensor
    quadrature: Tensor

    def __init__(self, settings: SIGRegSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.directions = settings.directions
        knots = torch.linspace(0, 3, settings.knots)
        normal = torch.exp(-(knots**2) / 2)  # the characteristic function of N(0, 1)
        trapezoid = torch.full_like(knots, 2 * 3 / (settings.knots - 1))
        trapezoid[[0, -1]] /= 2
        for name, values in {"knots": knots, "normal": normal, "quadrature": trapezoid * normal}.items():
            self.register_buffer(name, values[1:], persistent=False)  # the error at knot 0 is always 0

    def draw(self, generator: torch.Generator, batch: int) -> dict[str, Tensor]:
        normals = torch.randn(self.sizes.arch.latent_dim, self.directions, generator=generator)
        return {"directions": F.normalize(normals, dim=0)}

    def forward(self, shared: Pass, directions: Tensor) -> Tensor:
        latents = gather(shared.latents)
        with torch.autocast(latents.device.type, enabled=False):
            angles = self.knots[:, None, None] * (latents @ directions).flatten(
                1
            )  # (knots, B, T * directions)
            errors = (angles.cos().mean(1) - self.normal[:, None]) ** 2 + angles.sin().mean(1) ** 2
            return len(latents) * (self.quadrature * errors.mean(1)).sum()
