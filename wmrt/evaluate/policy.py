"""What an evaluation asks of the thing that it measures."""

from collections.abc import Mapping
from copy import copy
from typing import Any, Protocol, runtime_checkable

import numpy as np

from wmrt.costs import Goal
from wmrt.runtime.planner import Planner
from wmrt.spec import Spec


@runtime_checkable
class Policy(Protocol):
    """Anything that acts in N episodes at once, as `wmrt.Controller` does. Inputs are by name, (N, ...).

    It may also have:
    - `inputs`, the names that it reads. By default it gets every camera and sensor of the data and the task.
    - `image_size`, to get frames of that size, and not as they are stored.
    - `seed` and `scenario` among the parameters of `reset`, to get those numbers for each row.
    - `needs_observation()`, which says whether the next `act` reads `obs`. If not, nothing is drawn, and
      `obs` is None.
    """

    def reset(self, goal: Mapping[str, np.ndarray]) -> None: ...

    def act(self, obs: Mapping[str, np.ndarray]) -> np.ndarray:
        """(N, action_dim), in the simulator's units."""


Subject = Planner | Policy  # a planner is run by a `Controller`


def planner_of(subject: Any) -> Planner | None:
    found = getattr(subject, "planner", subject)
    return found if isinstance(found, Planner) else None


def spec_of(subject: Any) -> Spec | None:
    """That of its planner, unless it reads other inputs too."""
    planner, inputs = planner_of(subject), set(getattr(subject, "inputs", None) or ())
    return planner.spec if planner and inputs <= set(planner.spec.inputs) else None


def is_own(subject: Any) -> bool:
    """Whether it runs none of the user's code, so that its settings tell all that it does."""
    return type(subject) is Planner and subject.cost.built_in


def published(planner: Planner) -> Planner:
    """With the published cost in place of the bundle's, unless it was given one."""
    if planner.cost == (planner.given_cost or Goal()):
        return planner
    plain = copy(planner)
    plain.bundle = planner.bundle.with_control(cost=Goal())
    return plain.with_cost(planner.given_cost)


def describe(subject: Any, solver: bool = True) -> dict[str, Any]:
    """Which model ran, and how."""
    described: dict[str, Any] = {} if isinstance(subject, Planner) else {"policy": _name(subject)}
    if planner := planner_of(subject):
        model: dict[str, Any] = {"fingerprint": planner.bundle.identity, "method": planner.spec.method}
        model["collapsed"] = planner.spec.health and planner.spec.health.collapsed
        described |= {"model": model, "backend": planner.backend, "precision": planner.precision}
        described["cost"] = str(planner.cost)
        if solver:
            described |= {"solver": planner.solver.settings(), "proposal": planner.solver.proposal}
    return described


def _name(policy: Any) -> str:
    return type(getattr(policy, "wrapped", policy)).__name__
