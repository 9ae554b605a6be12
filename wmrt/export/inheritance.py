"""The settings that a new bundle takes over from the bundles that it replaces or was fine-tuned from."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from wmrt.costs import Cost, Sum
from wmrt.errors import Error
from wmrt.export.defaults import get_default_cost, get_default_solver
from wmrt.network.ops import Precision
from wmrt.runtime.bundle import Bundle
from wmrt.spec import Spec

type Predecessors = Mapping[Path, Bundle]

log = logging.getLogger(__name__)


def load_predecessors(paths: Iterable[Path]) -> dict[Path, Bundle]:
    """Return the bundle at each of `paths` that holds a readable one."""
    bundles = {}
    for path in paths:
        with suppress(Error):
            bundles[path] = Bundle.load(path)
    return bundles


def _has_same_interface(previous: Bundle, spec: Spec) -> bool:
    """Whether settings that count steps or frames mean the same for `previous` as for `spec`."""
    interfaces = {
        (each.inputs, each.actions.dim, each.frameskip, each.architecture.window)
        for each in (previous.manifest.spec, spec)
    }
    return len(interfaces) == 1


def inherit_precision(predecessors: Predecessors, spec: Spec) -> Precision | None:
    for path, previous in predecessors.items():
        if previous.manifest.precision and _has_same_interface(previous, spec):
            log.warning("Keeping the precision of %s: %s.", path, previous.manifest.precision)
            return previous.manifest.precision
    return None


def inherit_action_types(predecessors: Predecessors, spec: Spec) -> tuple[str, ...] | None:
    """Return the types that `export --action-types` gave this model before, if its checkpoint has others."""
    for previous in predecessors.values():
        previous_spec = previous.manifest.spec
        is_same_model = (previous_spec.health, previous_spec.actions.mean) == (spec.health, spec.actions.mean)
        if is_same_model and previous.manifest.action_types:
            return previous.manifest.action_types
    return None


def inherit_settings(bundle: Bundle, predecessors: Predecessors) -> Bundle:
    """Return `bundle` with the history, the replanning interval, and what `wmrt tune` chose before.

    A verdict and the record of episodes that tuning used are about the weights, so only equal ones keep them.
    """
    spec = bundle.manifest.spec
    for path, previous in predecessors.items():
        if not _has_same_interface(previous, spec):
            continue
        manifest = previous.manifest
        if previous.solver != get_default_solver(manifest.spec):
            if previous.solver.proposal and not spec.proposal:
                raise Error(
                    f"The solver of {path}, {previous.solver}, needs a proposal, and this model has none. "
                    "Run `wmrt train proposal`, or name another file."
                )
            log.warning("Keeping the solver of %s: %s.", path, previous.solver)
            bundle = bundle.with_settings(previous.solver)
        bundle = bundle.with_control(manifest.control.history, manifest.control.replan_every)
        bundle = bundle.changed(backends=manifest.backends)
        if previous.fingerprint == bundle.fingerprint:
            bundle = bundle.changed(verdict=manifest.verdict or bundle.manifest.verdict)
            if manifest.spec.split and manifest.spec.split.by_content:
                bundle = bundle.with_spec(split=manifest.spec.split)
        return bundle
    return bundle


def inherit_cost(bundle: Bundle, predecessors: Predecessors, cost: Cost | None) -> Cost:
    """Return `cost`, or else the previous custom cost, with the boxes that stay in force.

    A previous box stays unless `cost` has another of the same class.
    """
    spec = bundle.manifest.spec
    for path, previous in predecessors.items():
        default = get_default_cost(previous.manifest.spec)
        custom = Sum(tuple(part for part in previous.cost.parts if part not in default.limits.parts))
        if cost is not None:
            replaced_classes = {type(box) for _, box in cost.limits.parts}
            custom = Sum(tuple(part for part in custom.limits.parts if type(part[1]) not in replaced_classes))
        is_default = set(custom.parts) <= set(default.parts)
        if is_default or not (custom.limits.parts or _has_same_interface(previous, spec)):
            continue
        try:
            custom.terms(spec)
        except Error as error:
            raise Error(f"The cost of {path} would be lost. {error} Or name another file.") from error
        log.warning("Keeping %s from the cost of %s.", custom, path)
        cost = custom if cost is None else cost + custom
        break
    return bundle.cost if cost is None else cost.limited_by(bundle.cost)
