"""wmrt's own `ckpt.pt`, and reading any torch file without running code from it."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor, nn

from wmrt.errors import Error, first_fault
from wmrt.files import PathLike, atomic, existing_file
from wmrt.model.folding import Affine, under
from wmrt.model.heads.module import Head, Proposal, Readout, Value, heads_of
from wmrt.model.lewm import LeWM
from wmrt.spec import Health, Spec

FORMAT = "wmrt-checkpoint"
VERSION = 4


@dataclass(frozen=True)
class Checkpoint:
    spec: Spec
    model: LeWM  # the weights to export
    training: dict[str, Any] | None = None  # the trainer's own state: tensors and plain data only
    proposal: Proposal | None = None  # each head is present exactly when the spec describes it
    readout: Readout | None = None
    value: Value | None = None
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)  # fitted in closed form: see calibrate/
    # What every bundle of it starts from: `replan_every` and `verdict`, as a manifest stores them.
    deployment: Mapping[str, Any] = field(default_factory=dict)

    @property
    def heads(self) -> dict[str, Head]:
        return {name: head for name in ("proposal", "readout", "value") if (head := getattr(self, name))}

    @torch.no_grad()
    def fold(self) -> dict[str, np.ndarray]:
        """The planning weights, in fp32. Matrices are (inputs, outputs)."""
        folded, tensors = self.model.fold(), dict[str, Tensor]()
        for name, head in self.heads.items():
            folded |= under(name, head.fold())
        for name, each in folded.items():
            tensors |= (
                {name: each.weight, f"{name}.bias": each.bias} if isinstance(each, Affine) else {name: each}
            )
        tensors |= self._tensors()
        return {name: tensor.detach().float().contiguous().numpy() for name, tensor in tensors.items()}

    def _tensors(self) -> dict[str, Tensor]:
        return {name: torch.tensor(each, dtype=torch.float32) for name, each in self.arrays.items()}

    def save(self, path: PathLike) -> None:
        contents = {
            "format": FORMAT,
            "version": VERSION,
            "spec": self.spec.model_dump(mode="json"),
            "model": self.model.state_dict(),
            "proposal": None,
            **{name: head.state_dict() for name, head in self.heads.items()},
            "arrays": self._tensors(),
            "training": self.training,
            "deployment": dict(self.deployment),
        }
        with atomic(path) as temporary, temporary.open("wb") as file:
            try:
                torch.save(contents, file)
            except RuntimeError as error:  # how torch reports a failed write
                raise error.__context__ or error from None

    @staticmethod
    def load(path: PathLike) -> "Checkpoint":
        path = existing_file(path, "checkpoint")
        return Checkpoint.parse(read_tensors(path), path)

    @staticmethod
    def parse(contents: Mapping[str, Any], path: Path) -> "Checkpoint":
        if contents.get("format") != FORMAT:
            raise Error(f"{path} is not a checkpoint written by `wmrt train`.")
        if contents.get("version") not in range(1, VERSION + 1):
            raise Error(
                f"{path} has checkpoint format {contents.get('version')}, and this wmrt reads up to "
                f"{VERSION}. Upgrade wmrt."
            )
        try:
            spec = Spec.model_validate(contents.get("spec"))
        except ValidationError as error:
            raise Error(f"{path} is damaged: {first_fault(error)}.") from error
        if "collapsed" in (training := contents.get("training") or {}):  # where format 1 kept it
            spec = spec.model_copy(update={"health": spec.health or Health(collapsed=training["collapsed"])})
        modules: dict[str, Any] = {"model": LeWM.of(spec), **heads_of(spec)}
        for name, module in modules.items():
            load_weights(module.eval(), contents.get(name, {}), path)
        check_weights(stored := contents.get("arrays", {}), stored, path)
        arrays = {name: each.numpy() for name, each in stored.items()}
        deployment = contents.get("deployment", {})
        return Checkpoint(
            spec, training=contents.get("training"), arrays=arrays, deployment=deployment, **modules
        )


def read_tensors(path: Path) -> Mapping[str, Any]:
    """The dictionary in a torch file. Nothing but tensors and plain data is ever unpickled."""
    try:
        if zipfile.is_zipfile(path):  # torch does not check its archive's checksums
            with zipfile.ZipFile(path) as archive:
                if "manifest.json" in archive.namelist():
                    raise Error(f"{path} is a bundle, not a checkpoint. Name the ckpt.pt that it came from.")
                # It also skips an entry marked as a folder, and leaves that tensor uninitialised.
                folders = any(each.file_size and each.external_attr & 0x10 for each in archive.infolist())
                if folders or archive.testzip():
                    raise zipfile.BadZipFile
        with warnings.catch_warnings(action="ignore"):
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except (Error, MemoryError):
        raise
    except PermissionError as error:
        raise Error(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # damaged bytes raise nearly anything from inside the unpickler
        pickled = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+)", str(error))
        if pickled:
            raise Error(
                f"{path} holds pickled Python objects ({pickled[1]}), and loading them would run code. "
                "Where you trust the file, load it and save only its weights: "
                "torch.save(model.state_dict(), 'weights.pt')."
            ) from error
        raise Error(f"{path} is truncated, damaged or not a PyTorch checkpoint.") from error
    if not isinstance(contents, Mapping):
        raise Error(f"{path} holds a {type(contents).__name__}, not a dictionary of weights.")
    return contents


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], path: Path) -> None:
    check_weights(module.state_dict(), weights, path)
    module.load_state_dict(weights)


def check_weights(expected: Mapping[str, Tensor], weights: Mapping[str, Tensor], path: Path) -> None:
    """Each expected tensor is there, of the right shape and finite, and there is no other."""
    if not isinstance(weights, Mapping) or not all(isinstance(each, Tensor) for each in weights.values()):
        raise Error(f"{path} is damaged: its weights are not all tensors.")
    for problem, names in (("lacks", expected.keys() - weights), ("has unknown", weights - expected.keys())):
        if names:
            raise Error(f"{path} {problem} weights ({len(names)}), such as {min(names)}.")
    for name, tensor in weights.items():
        if tensor.shape != expected[name].shape:
            raise Error(
                f"{path}: {name} has shape {tuple(tensor.shape)}, "
                f"and the architecture needs {tuple(expected[name].shape)}."
            )
        if not tensor.isfinite().all():
            raise Error(f"{path}: {name} holds NaN or infinite weights.")
