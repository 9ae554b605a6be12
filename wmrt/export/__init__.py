"""From a checkpoint to a bundle that has been checked against PyTorch."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wmrt.calibrate import calibrated
from wmrt.cores import cores
from wmrt.costs import Cost, as_cost
from wmrt.data import Dataset, Source, open_dataset
from wmrt.data.inputs import align_dataset
from wmrt.data.split import by_content
from wmrt.errors import Error, choose
from wmrt.export import inheritance
from wmrt.export.defaults import get_default_cost, get_default_solver
from wmrt.export.limits import Limit, with_change, with_limits
from wmrt.export.reference import reference_of
from wmrt.files import PathLike, atomic, expand, owned
from wmrt.interop.checkpoints import load_checkpoint
from wmrt.interop.config import UNSPECIFIED_HEADS, HeadCounts
from wmrt.model.checkpoint import Checkpoint
from wmrt.network.ops import Precision
from wmrt.runtime.backends import PRECISIONS
from wmrt.runtime.backends.cpu import CpuBackend
from wmrt.runtime.backends.engines import installed, with_engines
from wmrt.runtime.bundle import Bundle, Control, Manifest, fingerprint, holds_engines
from wmrt.runtime.parity import DisagreementError, Parity, check

log = logging.getLogger(__name__)


class Exported(NamedTuple):
    bundle: Bundle
    parity: dict[Precision, Parity]
    files: tuple[Path, ...] = ()


def _checked(
    checkpoint: Checkpoint,
    precision: Precision | None,
    dataset: Dataset | None,
    action_types: tuple[str, ...] = (),
) -> Exported:
    checkpoint.model.eval()
    spec = checkpoint.spec
    if dataset is not None:
        dataset = align_dataset(dataset, spec)
        if (dim := dataset.actions.shape[1]) != spec.actions.dim:
            raise Error(
                f"The actions in {dataset.path} have {dim} dimensions, and the model's {spec.actions.dim}."
            )
        spec = spec.model_copy(update={"split": spec.split and by_content(spec.split, dataset)})
        if action_types or not (spec.motion and spec.motion.types):  # before format 4, types were guessed
            checkpoint = calibrated(
                replace(checkpoint, spec=spec), dataset, action_types=action_types or None
            )
            spec = checkpoint.spec
    weights = checkpoint.fold()
    manifest = Manifest(
        spec=spec,
        fingerprint=fingerprint(weights),
        own_bounds=(spec.actions.low, spec.actions.high),
        solver=get_default_solver(spec).settings(),
        control=Control(
            cost=str(get_default_cost(spec)), replan_every=checkpoint.deployment.get("replan_every")
        ),
        verdict=checkpoint.deployment.get("verdict"),
        action_types=action_types,
        precision=precision,
    )
    backend = CpuBackend(Bundle(manifest, weights, {}), "fp32", cores())
    reference = reference_of(checkpoint, backend, dataset)
    if not all(np.isfinite(array).all() for array in (*weights.values(), *reference.values())):
        raise Error("This model's predictions are NaN or infinite.")
    backend.bundle = bundle = Bundle(manifest, weights, reference)
    parity: dict[Precision, Parity] = {"fp32": check(backend)}
    if precision and precision != "fp32":
        try:
            parity[precision] = check(CpuBackend(bundle, precision, cores()))
        except DisagreementError as error:
            raise Error(f"{error} Use --precision fp32.") from error
    return Exported(bundle, parity)


def _engine_precision(bundle: Bundle, parity: dict[Precision, Parity]) -> Precision:
    """The precision that was asked for, or else fp16 if the model bears it."""
    if bundle.manifest.precision in ("fp16", "fp32"):
        return bundle.manifest.precision
    try:
        parity["fp16"] = check(CpuBackend(bundle, "fp16", cores()))
    except DisagreementError as error:
        log.warning("The TensorRT engines are in fp32. %s", error)
        return "fp32"
    return "fp16"


def bundle_of(
    checkpoint: Checkpoint, precision: Precision | None = None, data: Dataset | None = None
) -> Bundle:
    """The bundle of a model in memory. The check against PyTorch uses scenes of `data`, if it is given."""
    return _checked(checkpoint, precision, data).bundle


def load_healthy(
    source: PathLike,
    task: str | None,
    data: Source | None,
    force: bool,
    head_counts: HeadCounts = UNSPECIFIED_HEADS,
) -> Checkpoint:
    checkpoint = load_checkpoint(source, task, data, head_counts=head_counts)
    if checkpoint.spec.health and checkpoint.spec.health.collapsed and not force:
        raise Error(
            f"The latent of {source} has collapsed, so it cannot plan. Use the run's ckpt-healthy.pt if "
            "it has one, or train again with a higher sigreg.weight. To study it anyway, pass --force."
        )
    return checkpoint


def _partners(paths: list[Path], bundle: Bundle, existing: inheritance.Predecessors) -> list[Path]:
    """The `.trt` beside each `.wmrt`, and the reverse, where writing `paths` would leave it out of date."""
    stale = []
    for path in paths:
        partner = path.with_suffix(".wmrt" if holds_engines(path) else ".trt")
        if partner in paths or partner not in existing:
            continue
        identity = existing[partner].identity
        if identity != bundle.identity and (path not in existing or identity != existing[path].identity):
            raise Error(f"{partner} holds another model than {path} would. Delete it, or name another file.")
        if (
            identity == bundle.identity
            and existing[partner].changed(engines=None).manifest == bundle.manifest
        ):
            continue
        stale.append(partner)
    return stale


def export(
    source: PathLike,
    *outs: PathLike,
    task: str | None = None,
    data: Source | None = None,
    precision: str | None = None,
    action_low: Limit = None,
    action_high: Limit = None,
    action_change: Limit = None,
    action_types: str | Sequence[str] | None = None,
    history: int | None = None,
    replan_every: int | None = None,
    cost: Cost | str | None = None,
    force: bool = False,
    encoder_heads: int | None = None,
    predictor_heads: int | None = None,
    inherit_from: Sequence[Path] = (),
) -> Exported:
    """Write the model at `source` to each of `outs`, with TensorRT engines in those that end in `.trt`.

    Nothing is written unless every graph agrees with PyTorch. `NAME.wmrt` and `NAME.trt` stay the same model.
    A setting that is not given is that of the bundle which is replaced, or else of those at `inherit_from`.
    """
    chosen = choose("precision", precision, PRECISIONS) if precision else None
    paths = [expand(out) for out in outs]
    for path in paths:
        if path.suffix.lower() not in (".wmrt", ".trt"):
            raise Error(f"Cannot write {path}: a bundle's name ends in .wmrt, or in .trt for TensorRT.")
    if chosen == "int8" and paths and all(map(holds_engines, paths)):
        raise Error("int8 is for the CPU. Write a .wmrt file.")
    pairs = dict.fromkeys(
        each for path in paths for each in (path, path.with_suffix(".wmrt"), path.with_suffix(".trt"))
    )
    with owned(*dict.fromkeys(path.with_suffix(".wmrt") for path in paths)):
        dataset = open_dataset(data) if data else None
        checkpoint = load_healthy(source, task, dataset, force, HeadCounts(encoder_heads, predictor_heads))
        existing = inheritance.load_predecessors(pairs)
        predecessors = existing or inheritance.load_predecessors(inherit_from)
        chosen = chosen or inheritance.inherit_precision(predecessors, checkpoint.spec)
        if isinstance(action_types, str):
            action_types = action_types.split(",")
        types = tuple(action_types or inheritance.inherit_action_types(predecessors, checkpoint.spec) or ())
        if types and dataset is None:
            raise Error(f"The action types {','.join(types)} need --data, to fit the action prior for them.")
        bundle, parity, _ = _checked(checkpoint, chosen, dataset, types)
        bundle = with_limits(bundle, predecessors, action_low, action_high)
        bundle = with_change(bundle, predecessors, action_change)
        bundle = inheritance.inherit_settings(bundle, predecessors)
        stored_cost = inheritance.inherit_cost(bundle, predecessors, None if cost is None else as_cost(cost))
        bundle = bundle.with_control(history, replan_every, stored_cost)
        partners = _partners(paths, bundle, existing)
        paths += [each for each in partners if installed() or not holds_engines(each)]
        if any(map(holds_engines, paths)):
            bundle = with_engines(bundle, _engine_precision(bundle, parity))
        with ExitStack() as files:  # all are whole before any is renamed
            for path in paths:
                bundle.save(files.enter_context(atomic(path)))
            for partner in set(partners) - set(paths):
                log.warning(
                    "Removing %s, the earlier model's: there is no TensorRT here to renew it.", partner
                )
                partner.unlink()
    return Exported(bundle, parity, tuple(paths))
