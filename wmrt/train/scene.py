"""A coarse picture of the scene from the latent, so that it keeps things that no action or state asks for."""

from torch import Tensor, nn
from torch.nn import functional as F

from wmrt.spec import Count, Width
from wmrt.train.parallel import gather
from wmrt.train.term import Pass, Sizes, Term, Weighted


class SceneSettings(Weighted):
    side: Count = 16  # of the picture
    hidden: Width = 256


class Scene(Term):
    """The share of the pictures' variance that a head cannot draw from the latents."""

    def __init__(self, settings: SceneSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.side, hidden = settings.side, settings.hidden
        self.head = nn.Sequential(
            *(nn.Linear(sizes.arch.latent_dim, hidden), nn.GELU(), nn.Linear(hidden, hidden), nn.GELU()),
            nn.Linear(hidden, sizes.cameras * 3 * self.side**2),
        )

    @staticmethod
    def applies(sizes: Sizes) -> bool:
        return bool(sizes.cameras)

    def forward(self, shared: Pass) -> Tensor:
        pixels = shared.pixels if shared.recorded is None else shared.recorded.float()
        small = F.adaptive_avg_pool2d(pixels.flatten(0, -4).permute(0, 3, 1, 2), self.side)
        small = small.reshape(*shared.latents.shape[:2], -1)
        mean = (every := gather(small)).mean((0, 1))
        return F.mse_loss(self.head(shared.latents).float(), (small - mean) / ((every - mean).std() + 1e-6))
