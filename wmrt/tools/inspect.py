"""The facts about a dataset, a checkpoint or a bundle."""

import zipfile
from typing import TYPE_CHECKING, Any

from wmrt.errors import Error
from wmrt.files import expand

if TYPE_CHECKING:
    from wmrt.spec import Spec

Facts = dict[str, Any]

_MODEL_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")


def _dataset(source: str) -> Facts:
    from wmrt.data import open_dataset

    with open_dataset(source) as dataset:
        lengths = dataset.lengths
        facts: Facts = {
            "kind": "dataset",
            "format": dataset.format,
            "task": dataset.task,
            "render": dataset.render,
            "fps": dataset.fps,
            "episodes": len(lengths),
            "steps": int(lengths.sum()),
            "episode_length": {"min": int(lengths.min()), "mean": lengths.mean(), "max": int(lengths.max())},
            "fingerprint": dataset.fingerprint,
            "columns": {name: column._asdict() for name, column in dataset.columns.items()},
            "cameras": dataset.cameras or None,
            "dimension_names": {
                name: names for name in dataset.columns if (names := dataset.get_dimension_names(name))
            }
            or None,
            "warnings": dataset.warnings,
            "problems": [],
        }
        checks = {
            "actions": lambda: dataset.action_space().model_dump(),
            "frame": lambda: dataset.frames(0).shape,
        }
        for name, check in checks.items():
            try:
                facts[name] = check()
            except Error as error:
                facts["problems"].append(str(error))
    return facts


def _spec(spec: "Spec") -> Facts:
    split = spec.split and {"dataset": spec.split.dataset, "held_out_episodes": len(spec.split.held_out)}
    vectors = {vector.name: vector.dim for vector in spec.vectors} or None
    return spec.model_dump() | {"split": split, "pictures": list(spec.pictures) or None, "vectors": vectors}


def _model(source: str) -> Facts:
    from wmrt.interop.reading import read_model
    from wmrt.model.checkpoint import Checkpoint

    found = read_model(source)
    facts: Facts = {"kind": "checkpoint", "parameters": sum(x.numel() for x in found.model.parameters())}
    if not isinstance(found, Checkpoint):
        task = found.published.task if found.published else None
        known = {"format": "stable-worldmodel", "published": bool(found.published), "task": task}
        return facts | known | {"frameskip": found.frameskip, "architecture": found.model.arch.model_dump()}
    state = found.training or {}
    run = {key: state.get("recipe", {}).get(key) for key in ("steps", "preset", "seed")}
    run = {
        "step": state.get("step"),
        **run,
        "data": state.get("data"),
        "collapsed": found.spec.health and found.spec.health.collapsed,
    }
    return facts | {"format": "wmrt", **_spec(found.spec), "training": run if state else None}


def _bundle(source: str) -> Facts:
    from wmrt.runtime.bundle import Bundle

    bundle = Bundle.load(source)
    return {
        "kind": "bundle",
        "identity": bundle.identity,
        "parameters": sum(weight.size for weight in bundle.weights.values()),
        "weight_bytes": sum(weight.nbytes for weight in bundle.weights.values()),
        **bundle.manifest.model_dump(exclude={"spec", "format", "version"}),
        **_spec(bundle.manifest.spec),
    }


def describe(source: str) -> Facts:
    """What a file is goes by its contents where it is sound, and else by its name."""
    path = expand(source)
    suffix = path.suffix.lower()
    if suffix not in (".h5", ".hdf5") and path.is_file() and zipfile.is_zipfile(path):
        try:
            with zipfile.ZipFile(path) as archive:
                suffix = ".wmrt" if any(x.endswith("manifest.json") for x in archive.namelist()) else ".pt"
        except zipfile.BadZipFile as error:
            raise Error(f"{path} is a truncated or damaged archive.") from error
    if suffix in (".wmrt", ".trt"):
        return _bundle(source)
    if suffix in _MODEL_SUFFIXES or (
        path.is_dir() and any(x.suffix in _MODEL_SUFFIXES for x in path.iterdir())
    ):
        return _model(source)
    return _dataset(source)
