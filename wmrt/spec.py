"""Plain data that every layer shares: a model's sizes, its action space and where it came from."""

import base64
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

PIXEL_MEAN = (0.485, 0.456, 0.406)
PIXEL_STD = (0.229, 0.224, 0.225)

# LayerNorm epsilons of the published architecture.
ENCODER_EPS = 1e-12
MODULATION_EPS = 1e-6
NORM_EPS = 1e-5

MAX_INPUTS = 32
IMAGE_TRANSFORM_COUNT = 11  # that the input monitor tests: see runtime/control/appearance.py

# Sizes, limited far above real use so that a slip of the finger is refused before anything is allocated.
Side = Annotated[int, Field(gt=0, le=2048)]
Width = Annotated[int, Field(gt=0, le=32768)]
Count = Annotated[int, Field(gt=0, le=256)]

ActionType = Literal["position", "velocity", "delta", "force"]
# "relative" is any type but position, for a source that tells no more than that.
ResolvedActionType = Literal[ActionType, "relative", "unknown"]


def make_optional_field(default: Any) -> Any:
    """Return a field that is not serialized at its `default`, so that older files keep their identity."""
    return Field(default, exclude_if=lambda value: value == default)


class Record(BaseModel):
    """Immutable, finite, and with no unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Architecture(Record):
    """The sizes of a LeWM. The defaults are the published model's."""

    encoder: Literal["vit", "keypoint"] = "vit"  # a package of wmrt.model.encoders
    predictor: Literal["transformer", "mlp"] = "transformer"  # and one of wmrt.model.predictors
    image_size: Side = 224
    patch_size: Side = 14
    encoder_width: Width = 192
    encoder_depth: Count = 12
    encoder_heads: Count = 3
    encoder_mlp: Width = 768
    keypoints: Count = 16  # of the keypoint encoder
    latent_dim: Width = 192
    projector_hidden: Width = 2048
    projector_norm: Literal["batch", "layer", "none"] = "batch"
    window: Count = 3
    width: Width = 192
    depth: Count = 6
    heads: Count = 16
    head_dim: Width = 64
    mlp: Width = 2048
    action_channels: Width = 10
    action_hidden: Width = 768
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.encoder_width % self.encoder_heads:
            raise ValueError("encoder_width must be a multiple of encoder_heads")
        if self.image_size % self.patch_size:
            raise ValueError("image_size must be a multiple of patch_size")
        return self

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2


class Scaled(Record):
    """Vectors that the model reads normalised: less their mean, and over their standard deviation."""

    mean: Annotated[tuple[float, ...], Field(min_length=1)]
    std: tuple[PositiveFloat, ...]

    @model_validator(mode="after")
    def _check_scale(self) -> Self:
        if len(self.mean) != len(self.std):
            raise ValueError("mean and std need one value for each dimension")
        return self

    @property
    def dim(self) -> int:
        return len(self.mean)

    def normalise(self, values: np.ndarray) -> np.ndarray:
        return ((values - np.array(self.mean)) / np.array(self.std)).astype(np.float32)

    def denormalise(self, normalised: np.ndarray) -> np.ndarray:
        return (normalised * np.array(self.std) + np.array(self.mean)).astype(np.float32)


class ActionSpace(Scaled):
    """Statistics and bounds of each action dimension, in the data's units."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    # Where the recordings hold only a few values of a dimension: those. Empty where any value will do.
    values: tuple[tuple[float, ...], ...] = ()

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if {len(each) for each in (self.low, self.high, self.values or self.mean)} != {self.dim}:
            raise ValueError("mean, std, low and high need one value for each action dimension")
        if any(low > high for low, high in zip(self.low, self.high, strict=True)):
            raise ValueError("low is above high")
        for dim, (recorded, allowed) in enumerate(zip(self.values, self.allowed, strict=False)):
            if recorded and not allowed:
                raise ValueError(f"none of dimension {dim}'s values, {list(recorded)}, is within its limits")
        return self

    @property
    def allowed(self) -> list[list[float]]:
        """For each dimension, those of its `values` that lie within the bounds."""
        values = self.values or [()] * self.dim
        bounds = np.array([self.low, self.high], np.float32).T  # a typed 0.1 admits a recorded 0.1
        return [
            [x for x in each if low <= x <= high] for each, (low, high) in zip(values, bounds, strict=True)
        ]

    def clip(self, actions: np.ndarray) -> np.ndarray:
        """The nearest fp32 actions that are allowed, also where fp32 cannot hold a bound exactly."""
        low, high = np.array([self.low, self.high], np.float32)
        low = np.where(low < np.array(self.low), np.nextafter(low, high), low)
        return self.snap(
            actions.clip(low, np.where(high > np.array(self.high), np.nextafter(high, low), high))
        )

    def snap(self, actions: np.ndarray) -> np.ndarray:
        """Set each discrete dimension of `actions` to its nearest allowed value."""
        for dim, allowed in enumerate(self.allowed if self.values else ()):
            if allowed:
                actions[..., dim] = np.take(allowed, abs(actions[..., dim, None] - allowed).argmin(-1))
        return actions


class Motion(Record):
    """How the recorded actions move, by dimension. The prior's arrays are kept with the weights."""

    absolute: tuple[bool, ...]  # a target, which holds by staying the same; else it holds at zero
    sensed: tuple[bool, ...]  # a target that a sensor follows, so that its present value is known
    max_change: tuple[NonNegativeFloat, ...]  # from one step to the next, in the data's units
    spread: Annotated[float, Field(gt=0, le=1)] = 1.0  # around the proposal, against that around the prior
    types: tuple[ResolvedActionType, ...] = make_optional_field(())  # empty before format 4
    can_hold: bool = make_optional_field(True)  # False if any type is unknown
    # The largest recorded distance from a target to its sensor, or with no sensor to its estimate from the
    # latent, in the data's units. It is 0 unless `absolute`.
    max_tracking_error: tuple[NonNegativeFloat, ...] = make_optional_field(())


class Familiar(Record):
    """A controller's thresholds."""

    novelty: tuple[PositiveFloat, ...]  # for each camera: see runtime/control/appearance.py
    low: tuple[float, ...]  # the recorded range of the sensors, normalised and joined
    high: tuple[float, ...]
    near: NonNegativeFloat  # a latent this near the goal's has arrived
    loose: NonNegativeFloat  # so has one that two plans in a row leave this near
    # For each camera, how far a normalised sensor may move while its frame stays the same.
    frozen: tuple[PositiveFloat, ...] = make_optional_field(())
    # For each camera and transform, by how much undoing it must reduce the squared novelty; 0 is untested.
    transform_margins: tuple[tuple[NonNegativeFloat, ...], ...] = make_optional_field(())
    # The limits of `StallCounter.steps` in runtime/control/stalls.py, with 0 where there is none.
    stall_steps: tuple[tuple[NonNegativeInt, ...], ...] = make_optional_field(())


def _check_ids(packed: str) -> str:
    if len(base64.b64decode(packed, validate=True)) % 8:
        raise ValueError("it is not a whole number of episode ids")
    return packed


class Split(Record):
    """The episodes that a model has met, and those of its training set that it has not."""

    dataset: str  # the training set's fingerprint
    held_out: tuple[int, ...]  # places in that set
    used: Annotated[str, AfterValidator(_check_ids)] = (
        ""  # by training, a head or tuning: 64-bit ids, in base64
    )
    by_content: bool = False  # whether `used` covers the training. In format 1 it does not
    # Hashes of short runs of the used episodes' actions, packed as `used` is: see data/segments.py.
    segments: Annotated[str, AfterValidator(_check_ids)] = make_optional_field("")


class Probe(Record):
    state: tuple[float, ...]
    projections: Annotated[tuple[float, ...], Field(min_length=24, max_length=24)]


class Pictures(Record):
    """A fingerprint of the pictures that a model learnt from: see data/pictures.py."""

    size: Side  # of the stored frames, or 2048 for larger ones
    colours: Annotated[tuple[float, ...], Field(min_length=48, max_length=48)]
    spread: float
    probes: tuple[Probe, ...] = ()


class Health(Record):
    """The latent's collapse monitors when the model was saved."""

    collapsed: bool
    variance: float | None = None
    effective_rank: float | None = None


class ProposalSize(Record):
    """The sizes of a goal-conditioned action head, which gives plans of 1 to `horizon` blocks."""

    hidden: Width = 256
    depth: Count = 3
    horizon: Count = 5


class ValueSize(Record):
    """A head that estimates the blocks between a latent and a goal. Each counts `discount` times the last."""

    hidden: Width = 256
    depth: Count = 3
    discount: Annotated[float, Field(gt=0, lt=1)] = 0.97
    pace: Annotated[float, Field(gt=0, le=1)] = (
        0.4  # blocks of the way that each block of a plan should cover
    )
    proposal: ProposalSize = ProposalSize()  # its own, for far goals

    @property
    def most(self) -> float:
        """The value of a goal that is never reached."""
        return 1 / (1 - self.discount)

    def blocks(self, values: np.ndarray) -> np.ndarray:
        """Values as plain counts of blocks."""
        return np.log1p(-np.clip(values / self.most, 0, 0.99)) / np.log(self.discount)


class Vector(Scaled):
    """A column of numbers."""

    name: str


class ReadoutSpec(Vector):
    """A state that a head reads out of a latent."""

    aliases: tuple[str, ...] = ()  # the column's names in other files
    hidden: Width = 128
    error: tuple[float, ...]  # root mean square on held-out episodes, in the state's units
    low: tuple[float, ...] = make_optional_field(())  # the recorded range, normalised
    high: tuple[float, ...] = make_optional_field(())


class Spec(Record):
    """Everything about a world model but its weights."""

    architecture: Architecture = Architecture()
    cameras: tuple[str, ...] = ("pixels",)  # the inputs, named after the dataset's columns
    vectors: tuple[Vector, ...] = ()
    frameskip: PositiveInt = 5
    fps: PositiveFloat | None = None  # the recordings' steps a second, where they say
    actions: ActionSpace
    task: str | None = None
    render: str | None = None  # the render setting of the training data, where it records one
    method: str | None = None  # the training objective; None for an imported model
    split: Split | None = None
    pictures: dict[str, Pictures] = Field(default_factory=dict)  # by camera
    health: Health | None = None
    proposal: ProposalSize | None = None
    readout: ReadoutSpec | None = None
    value: ValueSize | None = None
    motion: Motion | None = None
    familiar: Familiar | None = None
    # The names of the dimensions, where the recordings have them. `sensor_names` is keyed by input.
    action_names: tuple[str, ...] = make_optional_field(())
    sensor_names: dict[str, tuple[str, ...]] = make_optional_field({})

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        if not 0 < len(set(self.inputs)) == len(self.inputs) <= MAX_INPUTS:
            raise ValueError(f"a model has 1 to {MAX_INPUTS} inputs, each with a name of its own")
        motion, familiar = self.motion, self.familiar
        if motion and {len(motion.absolute), len(motion.sensed), len(motion.max_change)} != {
            self.actions.dim
        }:
            raise ValueError("motion needs one value for each action dimension")
        if motion and not {len(motion.types), len(motion.max_tracking_error)} <= {0, self.actions.dim}:
            raise ValueError("motion.types and motion.max_tracking_error need one value for each dimension")
        sizes = len(self.cameras), self.vector_dim, self.vector_dim
        if familiar and (len(familiar.novelty), len(familiar.low), len(familiar.high)) != sizes:
            raise ValueError(
                "familiar needs one value for each camera, and for each dimension of the sensors"
            )
        if familiar and len(familiar.frozen) not in (0, len(self.cameras) * bool(self.vectors)):
            raise ValueError("familiar.frozen needs sensors, and then one value for each camera or none")
        row_lengths = [len(row) for row in familiar.transform_margins] if familiar else []
        if row_lengths and row_lengths != [IMAGE_TRANSFORM_COUNT] * len(self.cameras):
            raise ValueError(f"familiar.transform_margins needs {IMAGE_TRANSFORM_COUNT} values a camera")
        row_lengths = [len(row) for row in familiar.stall_steps] if familiar else []
        if row_lengths and row_lengths != [self.actions.dim] * (len(self.inputs) + 2):
            raise ValueError("familiar.stall_steps needs 2 + inputs rows, each with a value for each action")
        return self

    @model_validator(mode="after")
    def _check_dimensions(self) -> Self:
        if len(self.action_names) not in (0, self.actions.dim):
            raise ValueError("action_names needs one name for each action dimension, or none")
        sensor_dims = {vector.name: vector.dim for vector in self.vectors}
        if any(len(names) != sensor_dims.get(name) for name, names in self.sensor_names.items()):
            raise ValueError("sensor_names needs one name for each dimension of a sensor that is an input")
        if self.readout and not {len(self.readout.low), len(self.readout.high)} <= {0, self.readout.dim}:
            raise ValueError("readout.low and readout.high need one value for each dimension, or none")
        return self

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*self.cameras, *(vector.name for vector in self.vectors))

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """Of one observation's frames, as the networks take them. A lone camera has no axis of its own."""
        size, count = self.architecture.image_size, len(self.cameras)
        return (size, size, 3) if count == 1 else (count, size, size, 3)

    @property
    def vector_dim(self) -> int:
        return sum(vector.dim for vector in self.vectors)

    @property
    def block_dim(self) -> int:
        """Width of the `frameskip` joined actions that lead from one latent to the next."""
        return self.frameskip * self.actions.dim
