"""The `.wmrt` and `.trt` files: everything that planning needs, in one zip."""

import json
import zipfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt, ValidationError, field_validator, model_validator
from safetensors import numpy as safetensors

from wmrt.costs import Cost, parse
from wmrt.errors import Error, first_fault, first_line
from wmrt.files import PathLike, atomic, existing_file, expand, owned
from wmrt.model.graphs import ENCODER, READOUT, VALUE, Network, external, inline
from wmrt.network.onnx_ops import OnnxOps
from wmrt.network.ops import Precision
from wmrt.runtime.control.schedule import Schedule
from wmrt.runtime.portable_graphs import build_network_graph, build_prior_graph
from wmrt.runtime.prior import Prior
from wmrt.runtime.solvers import Solver, make_solver
from wmrt.spec import Architecture, ProposalSize, ReadoutSpec, Record, Spec, ValueSize, Vector

FORMAT = "wmrt-bundle"
VERSION = 4
REFERENCE_HORIZON = 5  # of the reference results
MAX_BYTES = 4 * 2**30
READ_BYTES = 2**16
MANIFEST, WEIGHTS, REFERENCE = "manifest.json", "weights.safetensors", "reference.safetensors"


class Engines(Record):
    """What a `.trt` file's engines were built with and for."""

    library: str
    version: str
    target: str
    precision: Precision
    graphs: int = 1  # their revision

    def __str__(self) -> str:
        return f"{self.precision}, from {self.library} {self.version} for {self.target}"


class Control(Record):
    """How a controller runs the model, unless it is told otherwise."""

    history: PositiveInt | None = None  # by default, the model's window
    replan_every: PositiveInt | None = None  # steps; by default, a plan is run to its end
    cost: str = "Goal()"


class Verdict(Record):
    """The result of the offline check on these weights."""

    passed: bool
    failed_checks: tuple[str, ...] = ()


class Manifest(Record):
    format: Literal["wmrt-bundle"] = "wmrt-bundle"
    version: int = VERSION
    spec: Spec
    fingerprint: str  # of the weights
    own_bounds: tuple[tuple[float, ...], tuple[float, ...]] | None = None  # of the actions, before any limits
    own_change: tuple[float, ...] | None = None  # the recordings' largest, where a user has set a tighter one
    solver: dict[str, Any]
    control: Control = Control()
    precision: Precision | None = None  # None leaves it to the backend
    backends: dict[str, str] = Field(default_factory=dict)  # by card: the fastest that `wmrt tune` found
    engines: Engines | None = None
    verdict: Verdict | None = None
    action_types: tuple[str, ...] = ()  # those that were given to export, and not by the checkpoint

    @field_validator("solver")
    @classmethod
    def _check_solver(cls, settings: dict[str, Any]) -> dict[str, Any]:
        try:
            make_solver(**settings)
        except (Error, TypeError, AttributeError) as error:
            raise ValueError(str(error).rstrip(".")) from error
        return settings

    @model_validator(mode="after")
    def _check_control(self) -> Self:
        if (self.control.history or 1) > (window := self.spec.architecture.window):
            raise ValueError(f"history must be from 1 to the model's window, {window}")
        try:
            parse(self.control.cost).terms(self.spec)
        except Error as error:
            raise ValueError(str(error).rstrip(".")) from error
        return self


class Sizes(Record):
    """The part of a spec that the weights were folded for. It is stored with them, and cannot be edited."""

    architecture: Architecture
    frameskip: int
    action_dim: int
    proposal: ProposalSize | None
    cameras: tuple[str, ...] = ("pixels",)
    vectors: tuple[Vector, ...] = ()
    readout: ReadoutSpec | None = None
    value: ValueSize | None = Field(None, exclude_if=lambda size: size is None)  # so identities last

    @staticmethod
    def of(spec: Spec) -> "Sizes":
        sizes = {name: getattr(spec, name) for name in Sizes.model_fields if name != "action_dim"}
        return Sizes(action_dim=spec.actions.dim, **sizes)


def _header(stored: bytes | memoryview) -> tuple[dict[str, Any], int]:
    """A safetensors file's table of contents, and where its data starts."""
    start = 8 + int.from_bytes(stored[:8], "little")
    return json.loads(bytes(stored[8:start])), start


def fingerprint(weights: Mapping[str, np.ndarray]) -> str:
    return _digest((name, weights[name]) for name in sorted(weights))


def _digest(weights: Iterable[tuple[str, np.ndarray]]) -> str:
    digest = sha256()
    for name, weight in weights:
        digest.update(name.encode())
        digest.update(weight.data)
    return digest.hexdigest()[:16]


@dataclass(frozen=True, eq=False)
class Bundle:
    manifest: Manifest
    weights: Mapping[str, np.ndarray] = field(repr=False)
    reference: Mapping[str, np.ndarray] = field(repr=False)  # see export/reference.py
    engines: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # by network

    @property
    def fingerprint(self) -> str:
        return self.manifest.fingerprint

    @property
    def identity(self) -> str:
        """Names what its plans depend on besides their settings: the weights, and the action space."""
        spec = self.manifest.spec
        facts = f"{self.fingerprint} {Sizes.of(spec).model_dump_json()} {spec.actions.model_dump_json()}"
        facts += "".join(each.model_dump_json() for each in (spec.motion, spec.familiar) if each)
        return sha256(facts.encode()).hexdigest()[:16]

    @property
    def solver(self) -> Solver:
        return make_solver(**self.manifest.solver)

    @cached_property
    def cost(self) -> Cost:
        return parse(self.manifest.control.cost)

    @cached_property
    def prior(self) -> Prior | None:
        return Prior(self.manifest.spec, self.weights) if self.manifest.spec.motion else None

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def _networks(self, history: int, horizon: int) -> list[Network]:
        spec = self.manifest.spec
        heads = [Network("proposal", history, horizon)] if spec.proposal else []
        heads += [head for head in (READOUT, VALUE) if getattr(spec, head.kind)]
        return [ENCODER, Network("rollout", history, horizon), *heads]

    @property
    def networks(self) -> list[Network]:
        """All that its solver runs, alone or in a controller that replans at any rate, and its self-check."""
        spec = self.manifest.spec
        history = self.manifest.control.history or spec.architecture.window
        replans = Schedule(self.solver.horizon, spec.frameskip, 1).replans(history, bool(spec.value))
        shapes = [(1, REFERENCE_HORIZON), *((frames, each.horizon) for frames, each in replans)]
        return list(dict.fromkeys(network for shape in shapes for network in self._networks(*shape)))

    def changed(self, **settings: Any) -> "Bundle":
        """The same weights with other entries in the manifest."""
        return replace(self, manifest=self.manifest.model_copy(update=settings))

    def with_spec(self, **facts: Any) -> "Bundle":
        return self.changed(spec=self.manifest.spec.model_copy(update=facts))

    def with_control(
        self, history: int | None = None, replan_every: int | None = None, cost: Cost | None = None
    ) -> "Bundle":
        """The same model with those control settings that are not None."""
        if cost and not cost.built_in:
            raise Error("A bundle holds no code, so it can store only built-in costs.")
        Schedule(self.solver.horizon, self.manifest.spec.frameskip, replan_every)
        given = {"history": history, "replan_every": replan_every, "cost": cost and str(cost)}
        control = self.manifest.control.model_dump() | {key: x for key, x in given.items() if x is not None}
        try:
            return replace(self, manifest=Manifest.model_validate(dict(self.manifest) | {"control": control}))
        except ValidationError as error:
            raise Error(f"{first_fault(error)}.") from error

    def with_settings(self, solver: Solver | None = None, precision: Precision | None = None) -> "Bundle":
        """The same model with other defaults."""
        solver, precision = solver or self.solver, precision or self.manifest.precision
        return self.changed(solver=solver.settings(), precision=precision)

    def _as_file(self, path: Path) -> "Bundle":
        """Engines are code, so no file but a `.trt` gives or takes them."""
        return self if holds_engines(path) else replace(self.changed(engines=None), engines={})

    def save(self, path: PathLike) -> None:
        self._as_file(expand(path))._write(path)

    def _write(self, path: PathLike) -> None:
        """The graphs are for other tools. They read their weights from the safetensors file beside them."""
        stored = safetensors.save(
            dict(self.weights), {"sizes": Sizes.of(self.manifest.spec).model_dump_json()}
        )
        header, start = _header(stored)

        def store_tensor(name: str, array: np.ndarray) -> Any:
            if name not in header:
                return inline(name, array)
            return external(name, array, WEIGHTS, start + header[name]["data_offsets"][0])

        members = {MANIFEST: self.manifest.model_dump_json(indent=1).encode(), WEIGHTS: stored}
        members[REFERENCE] = safetensors.save(dict(self.reference))
        for network in self._networks(1, self.solver.horizon):
            ops = OnnxOps(dict(sorted(self.weights.items())))
            model = build_network_graph(
                network, self.manifest.spec, ops, self.prior, self.solver, store_tensor
            )
            members[f"{network.kind}.onnx"] = model.SerializeToString()
        if self.prior:
            members["prior.onnx"] = build_prior_graph(self.prior, self.solver, inline).SerializeToString()
        members |= {f"{name}.engine": engine for name, engine in self.engines.items()}
        if sum(map(len, members.values())) > MAX_BYTES:
            raise Error(f"This model is too large: a bundle holds at most {MAX_BYTES // 2**30} GiB.")
        with atomic(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
            for name, contents in members.items():
                member = zipfile.ZipInfo(name)
                member.external_attr = 0o644 << 16
                archive.writestr(
                    member, contents, zipfile.ZIP_STORED if name == WEIGHTS else zipfile.ZIP_DEFLATED, 1
                )

    @staticmethod
    def load(path: PathLike) -> "Bundle":
        """Graphs are written afresh from the weights, so the file's own are never parsed or run."""
        if (expand(path) / MANIFEST).is_file():
            raise Error(f"{path} is an unzipped bundle. Zip that folder, and name the file .wmrt.")
        path = existing_file(path, "bundle")
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                    raise Error(f"{path} holds more than {MAX_BYTES // 2**30} GiB, the limit for a bundle.")
                folder = _folder(archive, path)
                manifest = _manifest((folder / MANIFEST).read_bytes(), path)
                weights = _weights(folder / WEIGHTS, manifest, path)
                reference = safetensors.load((folder / REFERENCE).read_bytes())
                members = folder.iterdir() if holds_engines(path) else ()
                engines = {each.stem: each.read_bytes() for each in members if each.suffix == ".engine"}
        except (Error, MemoryError):
            raise
        except PermissionError as error:
            raise Error(f"Cannot read {path}: {error.strerror}.") from error
        except Exception as error:  # each decompressor and parser has its own
            raise Error(
                f"{path} is truncated, damaged or not a wmrt bundle ({first_line(error)}). "
                "`wmrt export` makes one from a checkpoint."
            ) from error
        bundle = Bundle(manifest, weights, reference, engines)._as_file(path)
        if bundle.manifest.engines and not engines:
            raise Error(f"{path} is damaged: its TensorRT engines are missing. Export it again.")
        return bundle


def store_verdict(path: PathLike, verdict: Verdict) -> None:
    """Write `verdict` into the bundle at `path`, and into a `.wmrt` or `.trt` of that model beside it."""
    path = expand(path)
    partner_path = path.with_suffix(".wmrt" if holds_engines(path) else ".trt")
    with owned(path.with_suffix(".wmrt")):
        bundle = Bundle.load(path)
        bundle.changed(verdict=verdict).save(path)
        if partner_path.is_file() and (partner := Bundle.load(partner_path)).identity == bundle.identity:
            partner.changed(verdict=verdict).save(partner_path)


def holds_engines(path: Path) -> bool:
    return path.suffix.lower() == ".trt"


def _weights(member: zipfile.Path, manifest: Manifest, path: Path) -> dict[str, np.ndarray]:
    """Views of one buffer, where safetensors' own loader would hold two copies. Every weight is fp32.

    A second thread reads them while this one takes their fingerprint.
    """
    entry: Any = copy(member.root.getinfo(member.at))
    entry.CRC = None  # the fingerprint covers the same bytes, and the zip's own sum would take as long again
    stored, weights = np.empty(entry.file_size, np.uint8).data, dict[str, np.ndarray]()

    def read_to(end: int) -> memoryview:
        for at in range(file.tell(), min(end, len(stored)), READ_BYTES):
            stored[at : at + READ_BYTES] = file.read(READ_BYTES)
        return stored[:end]

    def read(name: str) -> tuple[str, np.ndarray]:
        first, end = (start + offset for offset in header[name]["data_offsets"])
        weights[name] = np.frombuffer(read_to(end)[first:], "<f4").reshape(header[name]["shape"])
        return name, weights[name]

    with member.root.open(entry) as file, ThreadPoolExecutor(1) as reader:
        header, start = _header(read_to(8 + int.from_bytes(read_to(8), "little")))
        sizes = Sizes.model_validate_json(header.pop("__metadata__")["sizes"])
        found = _digest(reader.map(read, sorted(header)))
    if found != manifest.fingerprint or sizes != Sizes.of(manifest.spec):
        raise Error(f"{path} is damaged: its weights are not the ones that its manifest describes.")
    return weights


def _folder(archive: zipfile.ZipFile, path: Path) -> zipfile.Path:
    """Where the members are. A bundle that was unzipped and zipped again has them in a folder."""
    if any(name.endswith("/data.pkl") for name in archive.namelist()):
        raise Error(f"{path} is a PyTorch checkpoint, not a bundle. Export it first: wmrt export {path}")
    found = [name.removesuffix(MANIFEST) for name in archive.namelist() if Path(name).name == MANIFEST]
    if len(found) > 1:
        raise Error(f"{path} holds several bundles, in the folders {', '.join(found)}. Zip one of them.")
    return zipfile.Path(archive, *found)


def _manifest(stored: bytes, path: Path) -> Manifest:
    contents = json.loads(stored)
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise ValueError("it has another program's manifest")
    if contents.get("version") not in range(1, VERSION + 1):
        raise Error(
            f"{path} has bundle format {contents.get('version')}, and this wmrt reads up to {VERSION}. "
            "Upgrade wmrt."
        )
    try:
        return Manifest.model_validate(contents | {"version": VERSION})
    except ValidationError as error:
        raise Error(f"{path} has a bad manifest: {first_fault(error)}.") from error
