"""The solver and the cost that a bundle has unless a user chooses others."""

import numpy as np

from wmrt.costs import Cost, Goal, KeepIn, StepsToGoal
from wmrt.runtime.solvers import CEM, Solver
from wmrt.spec import Spec

WITH_PROPOSAL = CEM(samples=64, iterations=3, elites=8, proposal=True)


def get_default_solver(spec: Spec) -> Solver:
    return WITH_PROPOSAL if spec.proposal else CEM()


def get_default_cost(spec: Spec) -> Cost:
    """Return the goal cost. If a sensor is read out, the cost also keeps it within its recorded range."""
    goal = StepsToGoal() if spec.value else Goal()
    if not (spec.readout and spec.familiar):
        return goal
    start = 0
    for vector in spec.vectors:
        if vector.name == spec.readout.name:
            recorded_range = np.array([spec.familiar.low, spec.familiar.high])[:, start : start + vector.dim]
            low, high = vector.denormalise(recorded_range)
            margin = np.array(spec.readout.error)
            return goal + KeepIn(vector.name, low - margin, high + margin)
        start += vector.dim
    return goal
