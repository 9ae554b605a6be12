"""Reading a model from any checkpoint: wmrt's, stable-worldmodel's (SWM's), le-wm's, TDV's or PhyLatent's."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file

from wmrt.errors import Error, first_fault, first_line
from wmrt.files import PathLike
from wmrt.interop.config import UNSPECIFIED_HEADS, Config, HeadCounts
from wmrt.interop.files import find_weights
from wmrt.interop.names import from_swm, model_weights
from wmrt.interop.published import PUBLISHED, Published, hash_tensors
from wmrt.model.checkpoint import FORMAT, Checkpoint, read_tensors
from wmrt.model.lewm import LeWM
from wmrt.spec import Architecture, Spec

NOTE_VERSION = 2  # of the `wmrt` section in the config of a folder that wmrt wrote for SWM


@dataclass(frozen=True)
class Imported:
    """A model from another tool. Its files do not say how its actions were scaled."""

    path: Path
    model: LeWM
    frameskip: int | None
    published: Published | None

    @property
    def block_dim(self) -> int:
        return self.model.action_encoder.mix.in_features


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_model(source: PathLike, head_counts: HeadCounts = UNSPECIFIED_HEADS) -> Checkpoint | Imported:
    """Read the model in a file, a directory or a Hugging Face repository, without running code from it.

    Args:
        source: A path or a repository id.
        head_counts: For a model whose files do not specify them. They must not contradict those files.
    """
    path = find_weights(source)
    contents = _read(path)
    if contents.get("format") == FORMAT:
        checkpoint = Checkpoint.parse(contents, path)
        _merge_head_counts(_get_head_counts(checkpoint.spec.architecture), head_counts, path)
        return checkpoint
    if isinstance(contents.get("state_dict"), Mapping):
        contents = contents["state_dict"]
    weights = model_weights(contents, path)
    digest = sha256(path)
    config = None if digest in PUBLISHED else Config.find(path.parent)
    # Weights that were trained further elsewhere keep the config, and may have other action statistics.
    is_exported = config is not None and config.get("wmrt.sha256") == digest
    published = (
        None if is_exported else PUBLISHED.get(digest) or PUBLISHED.get(hash_tensors(weights.values()))
    )
    if published:
        known_counts = _merge_head_counts(_get_head_counts(Architecture()), head_counts, path)
        return Imported(path, from_swm(weights, path, *known_counts), None, published)
    if config is None:
        model = from_swm(weights, path, *_merge_head_counts(UNSPECIFIED_HEADS, head_counts, path))
        return Imported(path, model, None, None)
    model = from_swm(weights, path, *_merge_head_counts(config.head_counts, head_counts, config.path))
    config.check(model.arch)
    imported = Imported(path, model, config.frameskip, None)
    return _exported(config, imported) if is_exported else imported


def _get_head_counts(architecture: Architecture) -> HeadCounts:
    return HeadCounts(architecture.encoder_heads, architecture.heads)


def _merge_head_counts(stored: HeadCounts, options: HeadCounts, path: Path) -> list[int]:
    """Return the encoder's and the predictor's head counts, as `stored` at `path` or in `options`."""
    counts = []
    for part, stored_count, option in zip(HeadCounts._fields, stored, options, strict=True):
        if option is not None and (type(option) is not int or option < 1):
            raise Error(f"--{part}-heads must be a positive integer; got {option!r}.")
        if stored_count and option not in (None, stored_count):
            raise Error(f"--{part}-heads is {option}, but the {part} of {path} has {stored_count} heads.")
        counts.append(stored_count or option or 0)
    if missing := [part for part, count in zip(HeadCounts._fields, counts, strict=True) if not count]:
        raise Error(
            f"{path} does not specify the number of attention heads of the {' and the '.join(missing)}. "
            f"Pass {' and '.join(f'--{part}-heads' for part in missing)} (the published model has 3 in the "
            "encoder and 16 in the predictor), or put the run's complete config beside the weights."
        )
    return counts


def _read(path: Path) -> Mapping[Any, Any]:
    if path.suffix.lower() != ".safetensors":
        return read_tensors(path)
    try:
        return load_file(path)
    except (SafetensorError, RuntimeError, ValueError) as error:
        raise Error(f"{path} is truncated, damaged or not a safetensors file: {first_line(error)}") from error


def _exported(config: Config, imported: Imported) -> Checkpoint:
    """The checkpoint that `wmrt export --to swm` wrote, whose config carries the spec."""
    if config.get("wmrt.version") not in range(1, NOTE_VERSION + 1):
        raise Error(f"{config.path} was written by a newer wmrt. Upgrade wmrt.")
    try:
        spec = Spec.model_validate(config.get("wmrt.spec"))
    except ValidationError as error:
        raise Error(f"{config.path} is damaged: {first_fault(error)}.") from error
    if spec.block_dim != imported.block_dim:
        raise Error(f"{config.path} is damaged: its actions do not fit the weights.")
    return Checkpoint(spec.model_copy(update={"architecture": imported.model.arch}), imported.model)
