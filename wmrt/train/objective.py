"""The training objective: one forward pass of the world model, and a weighted sum of terms."""

import zlib
from collections.abc import Generator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from wmrt.model.layers import Projector
from wmrt.model.lewm import LeWM
from wmrt.train import inverse, lewm, phylatent, scene, tdv
from wmrt.train.parallel import GlobalBatchNorm
from wmrt.train.recipe import METHODS, Recipe
from wmrt.train.term import Pass, Sizes, Term

# Each term's settings are the recipe's section of the same name.
TERMS: dict[str, type[Term]] = {
    "prediction": lewm.Prediction,
    "sigreg": lewm.SIGReg,
    "cameras": lewm.Cameras,
    "inverse": inverse.Inverse,
    "scene": scene.Scene,
    "tdv": tdv.TDV,
    "psg": phylatent.PSG,
    "fra": phylatent.FRA,
    "svic": phylatent.SVIC,
    "casc": phylatent.CASC,
    "ld": phylatent.LD,
}

# `frames`, `vectors`, `actions` and `states` of this process's clips, and the terms' noise as `term.name`.
# With augmentation, also the `shifted` frames and their `gains`.
Tensors = Mapping[str, Tensor]


def seed_for(seed: int, purpose: str, *counters: int) -> int:
    """Each use of randomness has its own stream, so adding a term changes no other's draws."""
    return int(np.random.SeedSequence([seed, zlib.crc32(purpose.encode()), *counters]).generate_state(1)[0])


@contextmanager
def seeded(seed: int, purpose: str) -> Generator[None]:
    """Seed the initial weights of modules built inside, and leave the caller's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed_for(seed, purpose))
        yield


class Objective(nn.Module):
    """A world model with its training-only heads.

    A term of the method whose weight is 0 takes no part in training, and is measured in evaluation mode.
    """

    def __init__(self, recipe: Recipe, sizes: Sizes) -> None:
        super().__init__()
        self.sizes, self.seed = sizes, recipe.seed
        with seeded(recipe.seed, "model"):
            self.model = LeWM(recipe.model, sizes.block_dim, sizes.cameras, sizes.vector_dim)
        for projector in self.model.modules():
            if isinstance(projector, Projector) and isinstance(projector.norm, nn.BatchNorm1d):
                projector.norm = GlobalBatchNorm(projector.norm.num_features)
        terms = {name: term for name, term in TERMS.items() if term.applies(sizes)}
        self.weights = {name: getattr(recipe, name).weight for name in terms if getattr(recipe, name).weight}
        self.terms = nn.ModuleDict()
        for name, term in terms.items():
            if name in self.weights or (name in METHODS[recipe.method] and name != "psg"):
                with seeded(recipe.seed, name):
                    self.terms[name] = term(getattr(recipe, name), sizes).requires_grad_(name in self.weights)

    def _active(self) -> dict[str, Term]:
        return {
            name: term
            for name, term in self.terms.items()
            if isinstance(term, Term) and (name in self.weights or not self.training)
        }

    def draw(self, step: int, batch: int) -> dict[str, Tensor]:
        """The noise of one step, for a global batch."""
        noise: dict[str, Tensor] = {}
        generator = torch.Generator()
        for name, term in self._active().items():
            generator.manual_seed(seed_for(self.seed, name, step))
            noise |= {f"{name}.{key}": value for key, value in term.draw(generator, batch).items()}
        return noise

    def share(self, inputs: Tensors, tokens: bool = False) -> Pass:
        model, vectors, actions = self.model, inputs["vectors"], inputs["actions"]
        pixels = model.normalise(inputs.get("shifted", inputs["frames"]), inputs.get("gains"))
        summaries, every = model.see(pixels, tokens)
        latents = model.fuse(summaries, vectors).float()
        sighted = model.fuse(summaries, None).float() if model.camera_projector else None
        embedded = model.action_encoder(actions).float()
        predicted = model.predict(latents[:, :-1], embedded).float()
        seen = inputs["frames"] if "shifted" in inputs else None, pixels, vectors, summaries, every
        return Pass(model, *seen, latents, sighted, actions, embedded, predicted, inputs["states"])

    def forward(self, inputs: Tensors) -> tuple[dict[str, Tensor], Tensor]:
        """The weighted total as `loss` with each unweighted term under its name, and the latents."""
        terms, losses = self._active(), {}
        shared = self.share(inputs, any(term.needs_tokens for term in terms.values()))
        for name, term in terms.items():
            noise = {key.split(".")[1]: value for key, value in inputs.items() if key.startswith(f"{name}.")}
            losses[name] = term(shared, **noise)
        total = torch.stack([weight * losses[name] for name, weight in self.weights.items()]).sum()
        return {"loss": total, **losses}, shared.latents
