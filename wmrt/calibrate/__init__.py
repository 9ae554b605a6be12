"""What a controller must know of the recordings: how they move, how they look, and how near is there."""

import logging
from dataclasses import replace

import numpy as np
import torch

from wmrt.calibrate.action_types import DeclaredTypes, get_stored_declaration, resolve_action_types
from wmrt.calibrate.latents import Encoding
from wmrt.calibrate.motion import fit_motion
from wmrt.calibrate.names import with_dimension_names
from wmrt.calibrate.thresholds import fit_thresholds
from wmrt.data import Dataset
from wmrt.data.augment import Augment
from wmrt.data.split import unused
from wmrt.model.checkpoint import Checkpoint
from wmrt.model.regression import Regression
from wmrt.runtime.goals import SENSORS

log = logging.getLogger(__name__)


def calibrated(
    checkpoint: Checkpoint,
    dataset: Dataset,
    device: torch.device | None = None,
    action_types: DeclaredTypes | None = None,
) -> Checkpoint:
    """Return `checkpoint` with an action prior and a controller's thresholds, in place of any that it has.

    Args:
        checkpoint: The model. It is returned unchanged if the episodes are too short.
        dataset: Its training set.
        device: Where frames are encoded. The default is the CPU.
        action_types: One type for all action dimensions, or one for each. The default is the types that
            `checkpoint` has, or else those that `resolve_action_types` finds.
    """
    spec = checkpoint.spec
    held = unused(spec.split, dataset)
    training, held_out = (np.flatnonzero(each if each.any() else ~each) for each in (~held, held))
    if spec.cameras and not dataset.cameras:
        return checkpoint
    spec = with_dimension_names(spec, dataset)
    encoding = Encoding(replace(checkpoint, spec=spec), dataset, device or torch.device("cpu"), few=True)
    least = max(4, spec.frameskip)
    if encoding.longest(training, least) < least:
        log.warning("The episodes of %s are too short to fit an action prior to.", dataset.path)
        return checkpoint

    targets = None
    if action_types is None:
        action_types, targets = get_stored_declaration(checkpoint)
    resolved = resolve_action_types(dataset, action_types, targets, spec.task)
    motion, arrays = fit_motion(encoding, training, resolved.types)
    if not resolved.is_known:
        log.warning("This model can plan, but cannot hold a robot still. %s", resolved.format_request())
    elif not spec.task:
        log.info("The action types are: %s.", resolved.format_types())
    if spec.motion:  # the proposal's, which does not depend on the types
        motion = motion.model_copy(update={"spread": spec.motion.spread})

    held_out = held_out if encoding.longest(held_out, least) == least else training
    augment = Augment(**(checkpoint.training or {}).get("recipe", {}).get("augment", {}))
    encoding.spec = spec.model_copy(update={"motion": motion})
    familiar, monitor_arrays = fit_thresholds(encoding, training, held_out, augment, arrays)
    arrays |= monitor_arrays
    if spec.vectors:
        rows = encoding.sample(training, 0)
        arrays |= Regression.fit(encoding.inputs.vectors[rows], encoding.latents(rows)).arrays(SENSORS)
    kept = {name: array for name, array in checkpoint.arrays.items() if not name.startswith("prior.")}
    spec = spec.model_copy(update={"motion": motion, "familiar": familiar})
    return replace(checkpoint, spec=spec, arrays=kept | arrays)
