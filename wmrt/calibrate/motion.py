"""Fitting the action prior: how fast actions change, what usually follows them, and where they start."""

from collections.abc import Sequence

import numpy as np

from wmrt.calibrate.latents import Encoding
from wmrt.calibrate.sensors import SensorMatch, match_sensors
from wmrt.model.regression import Regression, ridge
from wmrt.runtime.prior import leading_modes
from wmrt.spec import Motion, ResolvedActionType, Spec

BLOCKS = 5  # of the stretch that is fitted
STRETCHES = 20_000


def stretch_prior(stretches: np.ndarray, absolute: np.ndarray) -> dict[str, np.ndarray]:
    """`carry` and `modes`, from (N, 2 + steps, dim). A target is fitted as a change, so at rest it stays."""
    carry = np.zeros((3, stretches.shape[1] - 2, stretches.shape[2]))
    for dim, own in enumerate(stretches.astype(float).transpose(2, 0, 1)):
        if absolute[dim]:
            (gain,) = ridge(own[:, 1:2] - own[:, :1], own[:, 2:] - own[:, 1:2], 1e-5)
            carry[:2, :, dim] = -gain, 1 + gain
        else:
            carry[..., dim] = ridge(np.c_[own[:, :2], np.ones(len(own))], own[:, 2:], 1e-2)
    rest = stretches[:, 2:] - (carry[:2] * stretches[:, :2, None]).sum(1) - carry[2]
    rest = rest.reshape(len(rest), -1)
    variances, directions = np.linalg.eigh(rest.T @ rest / len(rest))
    modes = leading_modes((directions * np.sqrt(variances.clip(0))).T)
    return {"carry": carry, "modes": modes.reshape(-1, *carry.shape[1:])}


def _normalize_map(spec: Spec, match: SensorMatch) -> np.ndarray:
    """Return the gains and offsets of `match` from normalised sensors to normalised actions, (2, dim)."""
    if not spec.vectors:
        return np.zeros((2, spec.actions.dim))
    mean, std = np.concatenate([[vector.mean, vector.std] for vector in spec.vectors], 1)[:, match.indices]
    scale = np.array([match.gains * std, match.gains * mean + match.offsets - spec.actions.mean])
    return np.where(match.indices >= 0, scale / spec.actions.std, 0)


def fit_motion(
    encoding: Encoding, episodes: np.ndarray, types: Sequence[ResolvedActionType]
) -> tuple[Motion, dict[str, np.ndarray]]:
    """Return the motion limits and the prior's arrays for actions of `types`, from `episodes`."""
    spec = encoding.spec
    dataset = encoding.dataset
    actions = encoding.actions
    rows = dataset.starts(2, episodes)
    changes = dataset.sound_actions[rows + 1].astype(float) - dataset.sound_actions[rows]
    max_change = np.nanmax(np.abs(changes), axis=0)

    # Plans in a dimension of unknown type start from an estimate of its present value, as a target's do,
    # unless 0 is a valid action from which one recorded step reaches all the others.
    is_zero_allowed = np.array([not values or 0 in values for values in spec.actions.allowed])
    is_zero_in_reach = is_zero_allowed & (max_change >= np.nanmax(abs(dataset.sound_actions[rows]), 0))
    type_names = np.array(types)
    absolute = (type_names == "position") | ((type_names == "unknown") & ~is_zero_in_reach)

    steps = encoding.longest(episodes, max(BLOCKS * spec.frameskip, 2) + 2) - 2
    starts = encoding.sound(dataset.starts(2 + steps, episodes), 2 + steps)
    starts = np.random.default_rng(0).permutation(starts)[:STRETCHES]
    arrays = stretch_prior(actions[starts[:, None] + np.arange(2 + steps)], absolute)

    match = match_sensors(spec, dataset, episodes, absolute)
    sensed = match.indices >= 0
    arrays["follows"] = match.indices.clip(0)
    arrays["scale"] = _normalize_map(spec, match)
    max_errors = match.max_errors
    if (absolute & ~sensed).any():
        rows = encoding.sample(episodes, 1)
        latents = encoding.latents(rows)
        estimator = Regression.fit(latents, actions[rows])
        arrays |= estimator.arrays("seen")
        estimate_errors = abs(estimator(latents) - actions[rows]).max(0) * spec.actions.std
        max_errors = np.where(absolute & ~sensed, estimate_errors, max_errors)

    motion = Motion(
        absolute=absolute.tolist(),
        sensed=sensed.tolist(),
        max_change=max_change.tolist(),
        types=tuple(types),
        can_hold="unknown" not in types,
        max_tracking_error=max_errors.tolist(),
    )
    return motion, {f"prior.{name}": array for name, array in arrays.items()}
