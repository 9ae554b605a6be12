"""Deciding whether a robot has arrived at its goal."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from wmrt.spec import Familiar


class ArrivalState(NamedTuple):
    """What the earlier replans for one goal have found."""

    is_first_replan: bool = True
    was_close: bool = False  # at the last deadline
    arrival_latent: np.ndarray | None = None  # set while the robot has arrived


class ArrivalEvidence(NamedTuple):
    """The inputs of one decision. Each latent has shape (latent_dim,)."""

    latent: np.ndarray  # at the start of the next plan
    goal_latent: np.ndarray
    camera_distance: float | None  # between the present images and the goal's, if the goal has no sensors
    is_at_deadline: bool
    predict_held_latent: Callable[[], np.ndarray]  # after one block of holding


class ArrivalDetector:
    """A robot has arrived if it is near the goal and would stay there, or if plans bring it no nearer."""

    def __init__(self, thresholds: Familiar) -> None:
        self._near = thresholds.near
        self._loose = thresholds.loose

    def detect_arrival(self, state: ArrivalState, evidence: ArrivalEvidence) -> ArrivalState:
        """Return the state after this replan. Its `arrival_latent` is None unless the robot has arrived."""
        near = self._near
        # `loose` allows for the cameras' error, which only a goal without sensors has.
        loose = min(self._loose, 2 * near) if evidence.camera_distance is None else self._loose
        if state.arrival_latent is not None:
            has_stayed = np.linalg.norm(evidence.latent - state.arrival_latent) <= loose
            return state if has_stayed else ArrivalState(is_first_replan=False)

        arrived = ArrivalState(is_first_replan=False, arrival_latent=evidence.latent)
        distance = float(np.linalg.norm(evidence.latent - evidence.goal_latent))
        images_match = evidence.camera_distance is not None and evidence.camera_distance <= near
        if state.is_first_replan and (distance <= near or images_match):
            return arrived

        is_close = distance <= loose if evidence.is_at_deadline else state.was_close
        has_converged = evidence.is_at_deadline and is_close and state.was_close
        if distance <= near or has_converged:
            held_distance = np.linalg.norm(evidence.predict_held_latent() - evidence.goal_latent)
            if held_distance <= max(distance, near) + near / 2:
                return arrived
        return ArrivalState(is_first_replan=False, was_close=is_close and not state.is_first_replan)
