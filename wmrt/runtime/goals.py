"""Goals that are states, such as `{"joints": q}`, as latents."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from wmrt.errors import Error
from wmrt.model.regression import Regression
from wmrt.runtime import inputs
from wmrt.spec import Spec

SENSORS, READOUT = "goal.sensors", "goal.readout"


class StateGoal(NamedTuple):
    source: str  # whether it is of the `SENSORS`, joined, or of the `READOUT`
    values: np.ndarray  # normalised, ([N,] width). NaN stays as it is

    def latents(
        self, arrays: Mapping[str, np.ndarray], latents: np.ndarray, states: np.ndarray
    ) -> np.ndarray:
        """The present `latents`, moved as from their `states` to the goal's. The rest of the scene stays."""
        place, wanted = (
            Regression.of(arrays, self.source),
            np.where(np.isnan(self.values), states, self.values),
        )
        return (latents + place(wanted) - place(states)).astype(np.float32)


def state_goal(spec: Spec, arrays: Mapping[str, np.ndarray], goal: Any, ranks: range) -> StateGoal | None:
    """None for a goal that the encoder reads: one that has any camera, or every input."""
    if not isinstance(goal, Mapping) or any(name in goal for name in spec.cameras):
        return None
    if all(name in goal for name in spec.inputs):
        return None
    if any(each.name in goal for each in spec.vectors):
        source, wanted = SENSORS, [(each, each.name) for each in spec.vectors]
    elif spec.readout and (names := [x for x in (spec.readout.name, *spec.readout.aliases) if x in goal]):
        source, wanted = READOUT, [(spec.readout, names[0])]
    else:
        return None
    if f"{source}.weights" not in arrays:
        raise Error("This bundle takes no state as a goal. Run `wmrt train readout`, and export again.")
    given = {
        name: inputs.reading(vector, goal[name], f"goal[{name!r}]", ranks, missing=True)
        for vector, name in wanted
        if name in goal
    }
    leading, *others = {each.shape[:-1] for each in given.values()}
    parts = [given.get(name, np.full((*leading, vector.dim), np.nan)) for vector, name in wanted]
    if others or np.isnan(values := np.concatenate(parts, -1)).all(-1).any():
        raise Error("A goal's states must have the same rows, and each row at least one number.")
    return StateGoal(source, values)
