"""Solver settings. CEM, iCEM and MPPI are one loop (search.py); each preset describes its rounds."""

from dataclasses import asdict, dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, ClassVar, Literal

import numpy as np

from wmrt.errors import Error, choose
from wmrt.kernels.device import MAX_HORIZON, MAX_SAMPLES

MAX_ITERATIONS = 1000

# Candidates are normalised. "true" clamps them to the action bounds; "raw" clamps them to the bounds'
# raw values, as stable-worldmodel's iCEM does.
Clamp = Literal["none", "true", "raw"]


@dataclass(frozen=True)
class Round:
    """One pass of sample, roll out, cost and refit. Slots hold the mean, the kept elites, then draws."""

    samples: int
    elites: int
    with_mean: bool
    kept: int
    clamp: Clamp


@dataclass(frozen=True, kw_only=True)
class Solver:
    """What every solver has. `horizon` counts blocks of `frameskip` actions."""

    name: ClassVar[str]
    clamp: ClassVar[Clamp] = "true"
    published: ClassVar[bool] = False  # if so, it knows nothing of the bundle's action prior or cost

    samples: int = 300
    iterations: int = 30
    horizon: int = 5
    proposal: bool = False

    def __post_init__(self) -> None:
        self._require("samples", Integral, 2, MAX_SAMPLES)
        self._require("iterations", Integral, 0 if self.proposal else 1, MAX_ITERATIONS)
        self._require("horizon", Integral, 1, MAX_HORIZON)

    def _require(self, field: str, kind: type, low: float, high: float) -> None:
        value: Any = getattr(self, field)
        if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:
            what = "a whole number" if kind is Integral else "a number"
            raise Error(f"{field} must be {what} from {low} to {high}; got {value!r}.")
        object.__setattr__(self, field, int(getattr(self, field)) if kind is Integral else value)

    @property
    def initial_std(self) -> float:
        return 0.5 if self.proposal else 1.0

    @property
    def kept(self) -> int:
        """How many of its best candidates a plan hands to the next, as a warm start."""
        return 1

    @property
    def rollouts(self) -> int:
        """Candidates scored in one plan's search."""
        return self.samples * self.iterations

    def colour(self) -> np.ndarray:
        """The matrix that turns white noise along a plan into the solver's own."""
        return np.eye(self.horizon, dtype=np.float32)

    def settings(self) -> dict[str, Any]:
        """The solver as plain data; `make_solver(**settings)` gives it back."""
        return {"name": self.name, **asdict(self)}

    def __str__(self) -> str:
        return f"{self.name} {self.samples} × {self.iterations}" + (
            " from a proposal" if self.proposal else ""
        )


@dataclass(frozen=True, kw_only=True)
class CEM(Solver):
    """stable-worldmodel's cross-entropy method, with candidates clamped to the true action bounds."""

    name: ClassVar[str] = "cem"
    rescale: ClassVar[bool] = False  # whether each noise sequence is rescaled to unit std

    elites: int = 30
    momentum: float = 0.0
    noise_exponent: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("elites", Integral, 1, MAX_SAMPLES)
        self._require("momentum", Real, 0, 1)
        self._require("noise_exponent", Real, 0, 10)
        if self.elites > self.samples:
            raise Error(
                f"There are more elites ({self.elites}) than samples ({self.samples}). "
                "Lower elites or raise samples."
            )

    @property
    def rollouts(self) -> int:
        return sum(each.samples for each in self.rounds()[: self.iterations])

    @property
    def softness(self) -> float:
        """The temperature at which elites are weighted by their costs. At 0 they count alike."""
        return 0.0

    def rounds(self) -> list[Round]:
        """The search. The last round's best candidate is the plan, so a round of one returns the mean."""
        kept = int(self.proposal)  # the proposal, or whatever has beaten it, stays a candidate to the end
        search = [
            Round(self.samples, self.elites, True, kept if i else 0, self.clamp)
            for i in range(self.iterations)
        ]
        kept = kept if search else 0
        return [*search, Round(1 + kept, 1, True, kept, self.clamp)]

    def colour(self) -> np.ndarray:
        """That has unit variance and a 1/f^exponent spectrum."""
        if self.horizon == 1 or self.noise_exponent == 0:
            return super().colour()
        frequencies = np.fft.rfftfreq(self.horizon)
        frequencies[0] = frequencies[1]
        gain = frequencies ** (-self.noise_exponent / 2)
        matrix = np.fft.irfft(np.fft.rfft(np.eye(self.horizon)) * gain, self.horizon)
        return (matrix / np.linalg.norm(matrix[0])).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class ICEM(CEM):
    """Pinneri et al.'s iCEM: coloured noise, kept elites, a shrinking population, and the best plan found."""

    name: ClassVar[str] = "icem"

    momentum: float = 0.1
    noise_exponent: float = 2.0
    decay: float = 1.25
    keep: float = 0.3  # the share of the elites that the next iteration, and a warm start, keep

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("decay", Real, 1, 2)
        self._require("keep", Real, 0, 1)

    @property
    def kept(self) -> int:
        """At least the best elite, so that the last round's best is the best of the whole search."""
        return min(max(1, round(self.keep * self.elites)), self.samples - 1)

    def rounds(self) -> list[Round]:
        rounds = []
        for i in range(self.iterations):
            kept = self.kept if i else 0
            fresh = max(int(self.samples / self.decay**i), 2 * self.elites)
            with_mean = i == self.iterations - 1 or (i == 0 and self.proposal)
            rounds.append(Round(min(fresh + kept, self.samples), self.elites, with_mean, kept, self.clamp))
        return rounds or super().rounds()


@dataclass(frozen=True, kw_only=True)
class MPPI(CEM):
    """stable-worldmodel's MPPI, within the action bounds: a mean weighted by cost, and a fixed spread."""

    name: ClassVar[str] = "mppi"

    temperature: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("temperature", Real, 1e-9, 1e9)

    @property
    def softness(self) -> float:
        return self.temperature


@dataclass(frozen=True, kw_only=True)
class SwmCEM(CEM):
    """stable-worldmodel's CEM exactly: nothing is clamped, so actions may leave the bounds."""

    name: ClassVar[str] = "swm-cem"
    clamp: ClassVar[Clamp] = "none"
    published: ClassVar[bool] = True


@dataclass(frozen=True, kw_only=True)
class SwmICEM(CEM):
    """stable-worldmodel's iCEM exactly: no decay, 5 kept elites, and z-scores clamped to the raw bounds."""

    name: ClassVar[str] = "swm-icem"
    clamp: ClassVar[Clamp] = "raw"
    published: ClassVar[bool] = True
    rescale: ClassVar[bool] = True

    momentum: float = 0.1
    noise_exponent: float = 2.0

    def rounds(self) -> list[Round]:
        kept = min(5, self.elites, self.samples - 1)
        *search, last = super().rounds()
        return [
            *(replace(each, kept=kept if i else 0) for i, each in enumerate(search)),
            replace(last, clamp="true"),
        ]


@dataclass(frozen=True, kw_only=True)
class Adam(Solver):
    """Gradient descent (AdamW) on `samples` starts, through PyTorch; the best one is the plan."""

    name: ClassVar[str] = "adam"

    samples: int = 100
    learning_rate: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("learning_rate", Real, 0, 100)


SOLVERS: dict[str, type[Solver]] = {kind.name: kind for kind in (CEM, ICEM, MPPI, SwmCEM, SwmICEM, Adam)}


def make_solver(name: str | None = None, base: Solver | None = None, **settings: Any) -> Solver:
    """The preset called `name`, or else `base`, with those of `settings` that are not None."""
    base = choose("solver", name, SOLVERS)() if name else base or CEM()
    given = {key: value for key, value in settings.items() if value is not None}
    if unknown := given.keys() - {field.name for field in fields(base)}:
        raise Error(f"The {base.name} solver has no setting {min(unknown)!r}.")
    return replace(base, **given)
