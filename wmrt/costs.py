"""What a plan minimises. Costs add with `+` and take weights with `*`:

    Goal() + 0.1 * Smooth() + KeepOut("joints", low, high) + my_function

The built-in ones are kernels of the plan's own graph: see kernels/costs.py.
"""

import ast
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from wmrt.errors import Error, choose, first_line
from wmrt.kernels.costs import LAST, MEAN, NEAREST, TWINS, Array, Rollouts, Term
from wmrt.spec import ReadoutSpec, Spec

POINTS = {"last": LAST, "mean": MEAN, "nearest": NEAREST}
MARGIN = 6  # of a keep-out box, in the readout's typical errors: a rollout adds its own
STIFFNESS = 10  # of a keep-out box, for each dimension of the latent
WITHIN_REACH = 6  # blocks from the goal, where the distance between latents becomes a good guide
LAG = 0.5  # the cost of being a block behind on the way to a far goal, for each dimension of the latent


class Cost:
    """A number for each candidate, from its path, its actions and the goal."""

    # Whether a simple cost's kernel reads the states, or the values, of `Rollouts`. Each adds a network call.
    uses_readout: ClassVar[bool] = False
    uses_value_head: ClassVar[bool] = False

    @property
    def parts(self) -> tuple[tuple[float, "Cost"], ...]:
        """Its simple costs, each after its weight."""
        return ((1.0, self),)

    def __add__(self, other: "Cost | Callable") -> "Cost":
        return Sum(self.parts + as_cost(other).parts)

    def __radd__(self, other: Any) -> "Cost":
        return self if other == 0 else as_cost(other) + self  # `sum` starts from 0

    def __mul__(self, weight: float) -> "Cost":
        if not isinstance(weight, Real) or not math.isfinite(weight):
            raise Error(f"A cost's weight must be a finite number; got {weight!r}.")
        return Sum(tuple((float(weight) * own, part) for own, part in self.parts))

    __rmul__ = __mul__
    __array_ufunc__ = None  # so that a NumPy number can be a weight

    def __str__(self) -> str:
        """As `parse` reads it."""
        return " + ".join(
            each.text() if weight == 1 else f"{weight!r} * {each.text()}" for weight, each in self.parts
        )

    def text(self) -> str:
        if not is_dataclass(self):
            raise TypeError(f"{type(self).__name__} must be a dataclass: a bundle stores a cost's fields.")
        return f"{type(self).__name__}({', '.join(repr(getattr(self, x.name)) for x in fields(self))})"

    def term(self, spec: Spec) -> Term:
        """The kernel that computes a simple, built-in cost for this model."""
        raise NotImplementedError

    def terms(self, spec: Spec) -> list[Term]:
        """The kernels of its built-in parts."""
        terms = [(weight, part.term(spec)) for weight, part in self.parts if not isinstance(part, Function)]
        return [
            x._replace(weight=weight * x.weight, table=np.array(x.table, np.float32, ndmin=2))
            for weight, x in terms
        ]

    @property
    def built_in(self) -> bool:
        return not any(isinstance(part, Function) for _, part in self.parts)

    @property
    def reads_state(self) -> bool:
        return any(part.uses_readout for _, part in self.parts)

    @property
    def reads_value(self) -> bool:
        return any(part.uses_value_head for _, part in self.parts)

    @property
    def limits(self) -> "Cost":
        """Its boxes, which stay in force under another cost."""
        return Sum(tuple(each for each in self.parts if isinstance(each[1], Box)))

    def limited_by(self, other: "Cost") -> "Cost":
        """With those of `other`'s boxes that it lacks."""
        own = [part for _, part in self.parts]
        more = tuple(each for each in other.limits.parts if each[1] not in own)
        return Sum(self.parts + more) if more else self

    def of_functions(self, spec: Spec, rollouts: Rollouts, xp: Any = np) -> Array:
        """The part that the user's own functions give, for rollouts with one leading axis."""
        planned = rollouts.actions[:, -rollouts.path.shape[1] :].reshape(
            len(rollouts.path), -1, spec.actions.dim
        )
        actions = planned * _like(planned, spec.actions.std) + _like(planned, spec.actions.mean)
        functions = [(weight, part) for weight, part in self.parts if isinstance(part, Function)]
        return sum(weight * part(rollouts.path, actions, rollouts.goal, xp) for weight, part in functions)

    def of(self, spec: Spec, rollouts: Rollouts, xp: Any = np) -> Array:
        """The whole cost of rollouts with one leading axis, in NumPy or in torch."""
        total = 0 if self.built_in else self.of_functions(spec, rollouts, xp)
        for kernel, weight, mode, table in self.terms(spec):
            total = total + weight * TWINS[kernel](xp, rollouts, mode, _like(rollouts.path, table))
        return total


def _like(array: Array, values: ArrayLike) -> Array:
    return np.asarray(values, np.float32) if isinstance(array, np.ndarray) else array.new_tensor(values)


@dataclass(frozen=True)
class Sum(Cost):
    weighted: tuple[tuple[float, Cost], ...]

    @property
    def parts(self) -> tuple[tuple[float, Cost], ...]:
        return self.weighted


@dataclass(frozen=True)
class Goal(Cost):
    """The squared distance to the goal's latent: `at` the `last` step, the `mean`, or the `nearest` point."""

    at: str = "last"

    def __post_init__(self) -> None:
        choose("point of the path", str(self.at), POINTS)

    def term(self, spec: Spec) -> Term:
        return Term("goal_cost", 1, choose("point of the path", self.at, POINTS), 0)


@dataclass(frozen=True)
class StepsToGoal(Cost):
    """`Goal()` for a goal within reach. For a far one, how much the path lags behind a steady approach.

    The value head tells how far the goal is. A faster approach earns nothing, because the fastest plans
    are those that exploit the model's errors.
    """

    uses_value_head = True

    def term(self, spec: Spec) -> Term:
        if spec.value is None:
            raise Error("This bundle has no value head. Add one with `wmrt train value`, and export again.")
        return Term(
            "value_cost", 1, LAST, [WITHIN_REACH, spec.value.pace, LAG * spec.architecture.latent_dim]
        )


@dataclass(frozen=True)
class Effort(Cost):
    """The mean square of the actions, each dimension in units of its recorded spread."""

    def term(self, spec: Spec) -> Term:
        return Term("effort_cost", 1, 0, spec.actions.normalise(np.zeros(spec.actions.dim)))


@dataclass(frozen=True)
class Smooth(Cost):
    """The mean square of the change from each action to the next, in the same units."""

    def term(self, spec: Spec) -> Term:
        return Term("smooth_cost", 1, 0, np.zeros(spec.actions.dim))


def _keep_as_tuple(cost: Cost, *fields: str) -> None:
    """So that the cost can be hashed and printed. None, NaN and infinity all mean "any value"."""
    for name in fields:
        given = getattr(cost, name)
        try:
            values = np.array(given, float, ndmin=1)
            (_,) = values.shape
        except (TypeError, ValueError) as error:
            raise Error(f"{name} must be a number, or one for each dimension; got {given!r:.80}.") from error
        object.__setattr__(cost, name, tuple(x if math.isfinite(x) else None for x in values.tolist()))


def _readout(spec: Spec, state: str) -> ReadoutSpec:
    if spec.readout is None:
        raise Error(
            f"This bundle reads no state out of its latents. Add that with `wmrt train readout CKPT "
            f"--state-column {state}`, and export again."
        )
    if state not in (spec.readout.name, *spec.readout.aliases):
        raise Error(f"This bundle reads out {spec.readout.name!r}, and not {state!r}.")
    return spec.readout


def _normalised(readout: ReadoutSpec, values: Any) -> np.ndarray:
    if len(values) not in (1, readout.dim):
        raise Error(
            f"{readout.name!r} has {readout.dim} dimensions, and the cost gives {len(values)} values."
        )
    return readout.normalise(np.array(values, float))


@dataclass(frozen=True)
class Target(Cost):
    """The squared distance from a state to `value`, in units of each dimension's recorded spread.

    A dimension whose value is None does not count. `at` is as for `Goal`.
    """

    uses_readout = True

    state: str
    value: Any
    at: str = "last"

    def __post_init__(self) -> None:
        _keep_as_tuple(self, "value")
        choose("point of the path", str(self.at), POINTS)

    def term(self, spec: Spec) -> Term:
        value = _normalised(_readout(spec, self.state), self.value)
        table = [np.nan_to_num(value), np.isfinite(value)]
        return Term("target_cost", 1, choose("point of the path", self.at, POINTS), table)


@dataclass(frozen=True)
class Box(Cost):
    """A box from `low` to `high`, in the units of a state that is read out. A side of None is open."""

    uses_readout = True

    state: str
    low: Any
    high: Any

    def __post_init__(self) -> None:
        _keep_as_tuple(self, *(each.name for each in fields(self)[1:]))
        if set(self.low) == set(self.high) == {None}:
            raise Error("A box needs at least one side.")

    def sides(self, readout: ReadoutSpec, margin: Any = 0) -> tuple[np.ndarray, np.ndarray]:
        low, high = (_normalised(readout, each) for each in (self.low, self.high))
        if (low > high).any():
            raise Error(f"The box's low, {self.low}, is above its high, {self.high}.")
        return np.nan_to_num(low - margin, nan=-1e30), np.nan_to_num(high + margin, nan=1e30)


@dataclass(frozen=True)
class KeepOut(Box):
    """Keeps a state out of the box at every step.

    The box is widened by `margin` in the state's units, by default six times the readout's typical error.
    At a weight of 1, entering it outweighs the distance to the goal.
    """

    margin: Any = None

    def term(self, spec: Spec) -> Term:
        readout = _readout(spec, self.state)
        margin = _normalised(readout, self.margin) - _normalised(readout, [0])
        margin = np.where(np.isnan(margin), MARGIN * np.divide(readout.error, readout.std), margin)
        weight = STIFFNESS * spec.architecture.latent_dim
        return Term("keep_out_cost", weight, spec.frameskip, self.sides(readout, margin))


@dataclass(frozen=True)
class KeepIn(Box):
    """Keeps a state in the box at the end of every block. One that starts outside goes no further out."""

    def term(self, spec: Spec) -> Term:
        weight = STIFFNESS * spec.architecture.latent_dim
        return Term("keep_in_cost", weight, 0, self.sides(_readout(spec, self.state)))


@dataclass(frozen=True, eq=False)
class Function(Cost):
    """A user's `function(path, actions, goal)`: see docs/python.md. Wrap one in this to give it a weight."""

    function: Callable[[Array, Array, Array], Array]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and other.function is self.function

    def __hash__(self) -> int:
        return id(self.function)

    def text(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def __call__(self, path: Array, actions: Array, goal: Array, xp: Any) -> Array:
        copy = np.copy if xp is np else xp.clone  # it may change them
        arrays = [copy(each) for each in (path, actions, goal)]
        try:
            costs = self.function(*arrays)
        except (TypeError, RuntimeError, AttributeError) as error:
            if xp is np:
                raise
            raise Error(
                f"The adam solver gives {self.text()} torch tensors, and it fails: {first_line(error)}"
            ) from error
        if tuple(shape := np.shape(costs)) != (len(path),):
            raise Error(
                f"{self.text()} must return a cost for each of {len(path)} rows; got shape {tuple(shape)}."
            )
        if xp is not np and not xp.is_tensor(costs):
            raise Error(f"The adam solver needs {self.text()} to return a torch tensor, with its gradient.")
        return np.asarray(costs, np.float32) if xp is np else costs


BUILT_IN = {
    kind.__name__.lower(): kind for kind in (Goal, StepsToGoal, Effort, Smooth, Target, KeepOut, KeepIn)
}


def as_cost(cost: "Cost | Callable | str") -> Cost:
    if isinstance(cost, str):
        return parse(cost)
    if isinstance(cost, type) or not (isinstance(cost, Cost) or callable(cost)):
        raise Error(f"A cost is one of wmrt.costs, such as Goal(), or a function; got {cost!r:.80}.")
    return cost if isinstance(cost, Cost) else Function(cost)


def parse(text: str) -> Cost:
    """Built-in costs as Python writes them, such as "Goal() + 0.1 * Smooth()". Nothing is executed."""

    def read(node: ast.expr) -> Any:
        match node:
            case ast.BinOp(left, ast.Add(), right):
                return read(left) + read(right)
            case ast.BinOp(left, ast.Mult(), right):
                weight, cost = sorted((read(left), read(right)), key=lambda each: isinstance(each, Cost))
                return Cost.__mul__(cost, weight)
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), arguments, keywords):
                named: Any = {each.arg: ast.literal_eval(each.value) for each in keywords}
                return choose("cost", name, BUILT_IN)(*map(ast.literal_eval, arguments), **named)
        return float(ast.literal_eval(node))

    try:
        return as_cost(read(ast.parse(text.strip(), mode="eval").body))
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError) as error:
        raise Error(
            f'Cannot read the cost {text!r:.120}. Write it as in "Goal() + 0.1 * Smooth()".'
        ) from error
