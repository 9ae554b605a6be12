"""Holding a backend to the reference results in a bundle, which the plain PyTorch model gave."""

from typing import NamedTuple

import numpy as np

from wmrt.errors import Error
from wmrt.model.graphs import ENCODER, READOUT, VALUE, Network
from wmrt.runtime.backends.base import Backend

ELITES = 30


class DisagreementError(Error):
    """A backend computes something other than the model's function."""


class Parity(NamedTuple):
    error: float  # the worst latent or cost, against the typical size of one
    overlap: float  # the share of the reference's elites that are chosen, in the worse phase of the search


class Limit(NamedTuple):
    error: float
    overlap: float
    tie: float  # costs closer than this, against a typical one, are equal


LIMITS = {"fp32": Limit(1e-3, 0.95, 1e-5), "fp16": Limit(0.02, 0.8, 2e-4), "int8": Limit(0.25, 0.7, 2e-4)}


def elite_overlap(costs: np.ndarray, reference: np.ndarray, tie: np.ndarray | float = 0.0) -> np.ndarray:
    """The share of the best `ELITES` of `costs`, (..., S), that are elites by `reference` too."""
    chosen = np.take_along_axis(reference, costs.argsort(kind="stable")[..., :ELITES], -1)
    return (chosen <= np.sort(reference)[..., ELITES - 1 : ELITES] + tie).mean(-1)


def _relative(found: np.ndarray, right: np.ndarray) -> float:
    return float(np.linalg.norm(found - right) / (np.linalg.norm(right) + 1e-12))


def measure(backend: Backend) -> Parity:
    reference, run = backend.bundle.reference, backend.run
    encoded, latents, actions, costs = (
        reference[name] for name in ("encoded", "latents", "actions", "costs")
    )
    scenes, _, _, horizon, block_dim = actions.shape
    predicted = run(
        Network("rollout", 1, horizon),
        latents[:, :1].repeat(costs[0].size, 0),
        actions.reshape(-1, horizon, block_dim),
    )[:, -1]
    with np.errstate(all="ignore"):
        found = np.square(predicted.reshape(scenes, -1, latents.shape[-1]) - latents[:, 1:]).sum(-1)
        found = found.reshape(costs.shape)
        # Where actions barely move the latent, costs are rounding error, and the latent gives the scale.
        floor = 0.1 * np.square(latents[:, 1:]).sum(-1, keepdims=True) + 1e-12
        typical = np.maximum(np.median(costs[:, :1], axis=-1, keepdims=True), floor)
        errors = [
            _relative(run(ENCODER, *(reference[name] for name in ENCODER.inputs(backend.spec))), encoded),
            (abs(found - costs) / np.maximum(costs, typical)).max(),
        ]
        if "proposals" in reference:
            proposed = run(Network("proposal", 1, horizon), latents)
            errors.append(_relative(proposed, reference["proposals"]))
        if "states" in reference:
            errors.append(_relative(run(READOUT, latents[:, 0]), reference["states"]))
        if "values" in reference:
            errors.append(_relative(run(VALUE, latents[:, 0], latents[:, 1])[:, 0], reference["values"]))
    overlap = elite_overlap(found, costs, typical * LIMITS[backend.precision].tie)
    return Parity(float(np.max(errors)), float(overlap.mean(0).min()))


def check(backend: Backend) -> Parity:
    parity, limit = measure(backend), LIMITS[backend.precision]
    if not (parity.error <= limit.error and parity.overlap >= limit.overlap):
        raise DisagreementError(
            f"In {backend.precision} it disagrees with PyTorch: results are off by {parity.error:.2%} "
            f"(limit {limit.error:.1%}) and {parity.overlap:.0%} of the elites match "
            f"(least {limit.overlap:.0%})."
        )
    return parity
