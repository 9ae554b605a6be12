"""A training recipe: typed, and built in layers from a preset, a TOML file and single settings."""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from wmrt.data.augment import Augment
from wmrt.errors import Error, first_fault, first_line
from wmrt.files import PathLike, atomic, existing_file
from wmrt.spec import ActionType, Architecture, Count, Record
from wmrt.train.inverse import InverseSettings
from wmrt.train.lewm import CamerasSettings, PredictionSettings, SIGRegSettings
from wmrt.train.phylatent import CASCSettings, FRASettings, LDSettings, PSGSettings, SVICSettings
from wmrt.train.scene import SceneSettings
from wmrt.train.tdv import TDVSettings

# The terms that each method adds to LeWM's.
METHODS = {"lewm": (), "tdv": ("tdv",), "phylatent": ("psg", "fra", "svic", "casc", "ld")}

Settings = dict[str, Any]  # by dotted key, such as "psg.weight"
Switch = bool | Literal["auto"]
Share = Annotated[float, Field(ge=0, lt=1)]


class Optimiser(Record):
    """AdamW, with a linear warm-up and then a cosine."""

    learning_rate: PositiveFloat = 5e-5
    weight_decay: NonNegativeFloat = 1e-3
    clip: PositiveFloat = 1.0
    warmup: Share = 0.01  # of the schedule
    span: Annotated[float, Field(ge=1)] = 1.0  # the schedule's length, in runs
    muon: NonNegativeFloat = 0.0  # above 0, Muon trains the encoder's matrices, at this rate
    muon_decay: NonNegativeFloat = 0.1


class Data(Record):
    inputs: tuple[str, ...] = ()  # columns; by default `pixels`, or else every camera
    action_types: tuple[ActionType, ...] | None = None  # one for all action dimensions, or one for each
    targets: tuple[NonNegativeInt, ...] | None = None  # the indices of the action dimensions of type position
    frameskip: Count = 5
    held_out: Share = 0.1  # of the episodes
    split_seed: NonNegativeInt = 0  # apart from `seed`, so that runs can share their held-out episodes

    @field_validator("action_types", mode="before")
    @classmethod
    def _split_action_types(cls, value: Any) -> Any:
        """Accept the command line's form, `position,velocity`, and any letter case."""
        names = value.split(",") if isinstance(value, str) else value
        if not isinstance(names, list | tuple):
            return value
        return tuple(str(name).strip().lower() for name in names)


class Refit(Record):
    """The last stage, which fits the predictor on cached latents."""

    steps: NonNegativeInt = 0
    blocks: Count = 3  # of each rollout
    knee: NonNegativeFloat = 0.0


class Run(Record):
    """How the run is carried out and watched. These may change when it is resumed."""

    log_every: PositiveInt = 50
    save_every: PositiveInt = 2000  # steps between validations and checkpoints
    calibration_batches: PositiveInt = 16
    validation_batches: PositiveInt = 16
    bf16: Switch = "auto"
    compile: Switch = "auto"
    cuda_graph: bool = True
    recompute: Switch = "auto"  # trade time for memory: run each encoder block again in the backward pass


class Recipe(Record):
    """The defaults are the published LeWM's."""

    version: Literal[1] = 1
    method: str = "lewm"
    preset: str = "paper"
    task: str | None = None
    init: str | None = None  # the model that the run starts from
    seed: NonNegativeInt = 0
    steps: PositiveInt | None = None  # by default, as many as `epochs` take
    epochs: PositiveFloat = 10.0
    batch_size: Annotated[int, Field(ge=2, le=65536)] = 128  # over all processes
    model: Architecture = Architecture()
    data: Data = Data()
    optimiser: Optimiser = Optimiser()
    augment: Augment = Augment()
    refit: Refit = Refit()
    run: Run = Run()
    prediction: PredictionSettings = PredictionSettings()
    sigreg: SIGRegSettings = SIGRegSettings()
    cameras: CamerasSettings = CamerasSettings()
    inverse: InverseSettings = InverseSettings()
    scene: SceneSettings = SceneSettings()
    tdv: TDVSettings = TDVSettings()
    psg: PSGSettings = PSGSettings()
    fra: FRASettings = FRASettings()
    svic: SVICSettings = SVICSettings()
    casc: CASCSettings = CASCSettings()
    ld: LDSettings = LDSettings()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.fra.weight or self.method == "phylatent") and self.model.latent_dim % self.fra.heads:
            raise ValueError("model.latent_dim must be a multiple of fra.heads")
        if not self.prediction.weight:
            raise ValueError("prediction.weight must be above 0, or the predictor learns nothing")
        return self

    def settings(self) -> Settings:
        return flatten(self.model_dump())

    def changed(self, settings: Mapping[str, Any], source: str = "the settings") -> "Recipe":
        """This recipe with `settings`, nested or dotted. An error names their `source`."""
        merged, known = self.model_dump(), self.settings()
        for key, value in flatten(settings).items():
            if key not in known:
                raise Error(f"Unknown key {key!r} in {source}. {_suggest(key, known)}")
            section, _, name = key.rpartition(".")
            (merged[section] if section else merged)[name] = value
        try:
            return Recipe.model_validate_json(json.dumps(merged, default=_plain), strict=True)
        except ValidationError as error:
            raise Error(f"In {source}, {first_fault(error)}.") from error

    def save(self, path: PathLike) -> None:
        import tomli_w

        with atomic(path) as temporary:
            temporary.write_text(tomli_w.dumps(self.model_dump(exclude_none=True)), encoding="utf-8")


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def flatten(table: Mapping[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in table.items():
        name = prefix + str(key).strip().lower()
        more = flatten(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
        if twice := more.keys() & flat.keys():
            raise Error(f"{min(twice)!r} is set twice.")
        flat |= more
    return flat


def _suggest(key: str, known: Iterable[str]) -> str:
    """Name the key that was meant: it may be misspelt, in the wrong section, or a section itself."""
    section, _, leaf = key.rpartition(".")
    leaf = {"lr": "learning_rate", "alpha": "weight", "lambda": "weight"}.get(leaf, leaf)
    names = list(known)
    close = (
        [name for name in names if name.startswith(f"{key}.")]
        or get_close_matches(f"{section}.{leaf}".lstrip("."), names, n=1, cutoff=0.8)
        or [name for name in names if get_close_matches(leaf, [name.rpartition(".")[2]], cutoff=0.75)]
    )
    if close:
        return f"Did you mean {close[0]!r}?"
    siblings = [name for name in names if name.rpartition(".")[0] == section]
    return f"Choose from: {', '.join(siblings or dict.fromkeys(name.split('.')[0] for name in names))}."


def read_settings(path: PathLike) -> Settings:
    path = existing_file(path, "recipe")
    try:
        return flatten(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError as error:
        raise Error(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise Error(f"{path} is not valid TOML: {first_line(error)}.") from error


def parse_settings(assignments: Iterable[str]) -> Settings:
    """`KEY=VALUE` pairs from a command line. A value is TOML, or else plain text."""
    settings: Settings = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise Error(f"A setting is written KEY=VALUE, such as psg.weight=0; got {assignment!r}.")
        if key in settings:
            raise Error(f"{key!r} is set twice.")
        try:
            settings[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            settings[key] = {"true": True, "false": False}.get(text.strip().lower(), text.strip())
            if re.fullmatch(r"\.\d+", text.strip()):  # TOML wants 0.5 for .5
                settings[key] = float(text)
    return settings
