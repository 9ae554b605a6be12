"""A controller's thresholds: what looks familiar, and how near a goal counts as there."""

from collections.abc import Mapping

import numpy as np
import torch

from wmrt.calibrate.latents import Encoding
from wmrt.calibrate.stalls import fit_stall_limits
from wmrt.data.augment import Augment, changed
from wmrt.data.clips import action_blocks
from wmrt.runtime.control.appearance import (
    AppearanceModel,
    compute_descriptors,
    make_thumbnails,
    select_transforms,
)
from wmrt.spec import Familiar

FRAMES = 1024
LEAST_LIGHT = 0.1  # every model must put up with this much
LEAST_SPREAD = (0.03,) * 48 + (0.05, 0.1)  # of each number that describes a frame
HEADROOM = 1.5  # over the oddest held-out frame
NEAR = (0.04, 0.1)  # the least and the most that counts as there, against five blocks' usual distance
MIN_TRANSFORM_MARGIN = 20.0  # of squared novelty: a likelihood ratio of e¹⁰


def _sample_descriptors(encoding: Encoding, episodes: np.ndarray, augment: Augment) -> np.ndarray:
    """Return the descriptors of some frames, (2, N, cameras, 50): augmented, and as they are."""
    rng, spec = np.random.default_rng(0), encoding.spec
    rows = np.sort(rng.permutation(encoding.dataset.pictured(0, episodes))[:FRAMES])
    augment = augment.model_copy(update={"light": max(augment.light, LEAST_LIGHT)})
    parts = []
    for some in np.array_split(rows, len(rows) // 64 + 1):
        frames = encoding.inputs.read(some)[0].reshape(len(some), -1, *spec.frame_shape[-3:])
        augmented = changed(frames, *augment.draw(rng, frames.shape[:2]))
        parts.append(compute_descriptors(make_thumbnails(np.stack([augmented, frames]))))
    return np.concatenate(parts, 1)


def _fit_appearance(
    encoding: Encoding, training: np.ndarray, held_out: np.ndarray, augment: Augment
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """Return each camera's novelty limit and transform margins, and the arrays of an `AppearanceModel`."""
    training_descriptors = _sample_descriptors(encoding, training, augment)
    usual = training_descriptors[0]
    gaps = (usual - usual.mean(0)).swapaxes(0, 1).astype(float)
    covariances = gaps.mT @ gaps / len(usual) + np.diag(np.square(LEAST_SPREAD))
    arrays = {
        "familiar.mean": usual.mean(0),
        "familiar.whiten": np.linalg.cholesky(np.linalg.inv(covariances)),
    }
    descriptors = np.concatenate([training_descriptors, _sample_descriptors(encoding, held_out, augment)], 1)
    scores = AppearanceModel(arrays).compute_scores(descriptors)
    limits = HEADROOM * np.quantile(np.sqrt(scores[0, ..., 0]), 0.998, axis=0)
    # No recorded frame may reach the margin, and most must do so once they are transformed.
    gains = scores[..., :1] - scores[..., 1:]
    margins = np.maximum(MIN_TRANSFORM_MARGIN, HEADROOM * gains.max((0, 1)))
    return limits, margins * select_transforms(np.median(-gains[1], 0) > margins), arrays


@torch.no_grad()
def _radii(encoding: Encoding, episodes: np.ndarray) -> tuple[float, float]:
    """The distance within which the model cannot tell two latents apart, and that by which it seldom errs."""
    spec, skip = encoding.spec, encoding.spec.frameskip
    span = encoding.longest(episodes, 5 * skip) // skip * skip
    rows = encoding.sample(episodes, span)
    now, following, later = (encoding.latents(rows + each) for each in (0, skip, span))
    blocks = torch.from_numpy(action_blocks(encoding.actions, rows, 1, skip))
    predicted = encoding.model.rollout(torch.from_numpy(now)[:, None], blocks).numpy()
    usual = np.quantile(np.linalg.norm(later - now, axis=1), 0.75)
    near = np.clip(np.quantile(np.linalg.norm(predicted - following, axis=1), 0.25), *usual * np.array(NEAR))
    loose = 2 * near
    if spec.cameras and spec.vectors:  # a goal may be a picture alone
        unseen = np.linalg.norm(encoding.latents(rows, sensed=False) - now, axis=1)
        loose = max(loose, min(np.quantile(unseen, 0.95), 3 * NEAR[1] * usual))
    return float(near), float(loose)


def fit_thresholds(
    encoding: Encoding,
    training: np.ndarray,
    held_out: np.ndarray,
    augment: Augment,
    prior_arrays: Mapping[str, np.ndarray],
) -> tuple[Familiar, dict[str, np.ndarray]]:
    """Return the thresholds and their arrays. `encoding.spec` has the motion of `prior_arrays`."""
    novelty = np.empty(0)
    margins = np.empty((0, 0))
    arrays: dict[str, np.ndarray] = {}
    if encoding.spec.cameras:
        novelty, margins, arrays = _fit_appearance(encoding, training, held_out, augment)
    readings = encoding.inputs.vectors[encoding.dataset.starts(0, training)]
    near, loose = _radii(encoding, held_out)
    stall_limits = fit_stall_limits(encoding, training, prior_arrays)
    thresholds = Familiar(
        novelty=novelty.tolist(),
        low=np.nanmin(readings, 0).tolist(),
        high=np.nanmax(readings, 0).tolist(),
        near=near,
        loose=loose,
        frozen=stall_limits.frozen,
        transform_margins=margins.tolist(),
        stall_steps=stall_limits.stall_steps,
    )
    return thresholds, arrays
