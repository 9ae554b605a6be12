"""Limits on what a bundle may do: those that the user gives, and those that an earlier bundle had."""

import logging
from collections.abc import Sequence

import numpy as np
from pydantic import ValidationError

from wmrt.errors import Error, first_fault
from wmrt.export.inheritance import Predecessors
from wmrt.runtime.bundle import Bundle
from wmrt.spec import ActionSpace

type Limit = float | Sequence[float] | np.ndarray | None
INWARDS = np.array([[1], [-1]])  # the direction in which the low and the high bound narrow

log = logging.getLogger(__name__)


def with_change(bundle: Bundle, predecessors: Predecessors, change: Limit) -> Bundle:
    """With a tighter limit on the change of an action: `change`, or else that of `predecessors`."""
    motion = bundle.manifest.spec.motion
    for path, earlier in predecessors.items() if change is None else ():
        if earlier.manifest.own_change and (theirs := earlier.manifest.spec.motion):
            is_tightened = np.less(theirs.max_change, earlier.manifest.own_change)
            limit = np.where(is_tightened, theirs.max_change, np.inf)
            change = limit if change is None else np.minimum(change, limit)
            log.warning("Keeping the limit of %s on an action's change. --action-change sets another.", path)
    if change is None:
        return bundle
    if not motion:
        raise Error("A limit on an action's change needs the model's action prior. Pass --data too.")
    if np.size(change) not in (1, dim := len(motion.max_change)) or not np.all(np.greater_equal(change, 0)):
        raise Error(f"--action-change needs one size, or one for each of the {dim} action dimensions.")
    tighter = motion.model_copy(update={"max_change": tuple(np.minimum(motion.max_change, change).tolist())})
    return bundle.with_spec(motion=tighter).changed(own_change=motion.max_change)


def _narrowed(earlier: Bundle, new: Bundle) -> tuple[np.ndarray, np.ndarray]:
    """The bounds of `earlier`, (2, dim), and which of them a user has narrowed."""
    space = earlier.manifest.spec.actions
    bounds, own = np.array([space.low, space.high]), earlier.manifest.own_bounds
    if own is None and earlier.fingerprint == new.fingerprint:
        own = new.manifest.own_bounds
    if own is None:  # format 1, whose reference candidates were clipped to the model's own bounds
        drawn = space.denormalise(earlier.reference["actions"].reshape(-1, space.dim))
        own = drawn.min(0), drawn.max(0)
    return bounds, INWARDS * (bounds - own) > 1e-4 * np.array(space.std)


def with_limits(bundle: Bundle, predecessors: Predecessors, low: Limit, high: Limit) -> Bundle:
    """`bundle` within `low` and `high`. Where one is not given, those of `predecessors` are not widened."""
    space = bundle.manifest.spec.actions
    bounds, asked = np.array([space.low, space.high]), np.array([[low is not None], [high is not None]])
    for path, earlier in predecessors.items():
        theirs, narrowed = _narrowed(earlier, bundle)
        if not (kept := narrowed & ~asked).any():
            continue
        if theirs.shape != bounds.shape:
            raise Error(f"{path} has action limits for another robot. Name another file, or delete that one.")
        bounds = np.where(kept & (INWARDS * (theirs - bounds) > 0), theirs, bounds)
        log.warning(
            "Keeping the action limits of %s: %s to %s. --action-low and --action-high change them.",
            *(path, *bounds.round(6).tolist()),
        )
    for side, name, given in ((0, "--action-low", low), (1, "--action-high", high)):
        if given is not None and np.size(given) not in (1, space.dim):
            raise Error(f"{name} needs one value, or one for each of the {space.dim} action dimensions.")
        bounds[side] = bounds[side] if given is None else given
    try:
        limited = ActionSpace(**space.model_dump() | dict(zip(("low", "high"), bounds.tolist(), strict=True)))
    except ValidationError as error:
        raise Error(
            f"Cannot limit the actions to {bounds[0]} to {bounds[1]}: {first_fault(error)}."
        ) from error
    return bundle.with_spec(actions=limited)
