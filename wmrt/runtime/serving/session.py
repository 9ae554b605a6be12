"""One connection's controller, and answering the requests of several connections as one batch."""

import logging
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from wmrt.errors import Error, first_line
from wmrt.runtime.control.controller import Controller, SubmittedObservation
from wmrt.runtime.control.schedulers import Scheduler
from wmrt.runtime.serving.protocol import pack_message
from wmrt.runtime.serving.requests import RequestParser

type Frame = bytes | str  # a text frame is an error message

log = logging.getLogger(__name__)


class Session:
    """Serves one robot."""

    def __init__(self, controller: Controller, parser: RequestParser) -> None:
        self._controller = controller
        self._parser = parser
        self._goal: dict[str, np.ndarray] | None = None

    def submit_request(self, frame: Frame) -> SubmittedObservation:
        """Apply a request's goal and check its observation. A goal that is sent again changes nothing."""
        request = self._parser.parse_request(frame)
        goal = request.goal or self._goal
        if goal is None:
            raise Error("The first request must hold a `goal`: an image, or a dictionary of inputs.")
        if request.is_reset or self._goal is None:
            self._controller.reset(goal)
        elif not _are_equal(goal, self._goal):
            self._controller.set_goal(goal)
        self._goal = goal
        return self._controller.submit_observation(request.observation, request.executed)

    def create_reply(self, observation: SubmittedObservation) -> bytes:
        controller = self._controller
        actions = controller.predict_action_chunk(observation)
        return pack_message(
            {
                "actions": actions,
                "status": controller.status.value,
                "cause": controller.cause,
                "steps_left": controller.steps_left,
            }
        )


def process_batch(scheduler: Scheduler, requests: Sequence[tuple[Session, Frame]]) -> list[Frame]:
    """Return a reply or an error message for each request. `scheduler` plans for all of them at once."""
    replies: dict[int, Frame] = {}
    observations: dict[int, SubmittedObservation] = {}
    for index, (session, frame) in enumerate(requests):
        try:
            observations[index] = session.submit_request(frame)
        except Exception as error:
            replies[index] = _format_error(error)
    with suppress(Exception):  # each session then plans alone, and only the one at fault gets the error
        scheduler.update_plans([entry for observation in observations.values() for entry in observation])
    for index, observation in observations.items():
        try:
            replies[index] = requests[index][0].create_reply(observation)
        except Exception as error:
            replies[index] = _format_error(error)
    return [replies[index] for index in range(len(requests))]


def _format_error(error: Exception) -> str:
    """Return the text for the client. Only wmrt's own messages reach it."""
    if isinstance(error, Error):
        return str(error)
    log.error("A request failed: %s: %s", type(error).__name__, first_line(error))
    return "The server could not answer this request."


def _are_equal(goal: dict[str, np.ndarray], other: dict[str, np.ndarray]) -> bool:
    if goal.keys() != other.keys():
        return False
    return goal is other or all(np.array_equal(goal[name], other[name], equal_nan=True) for name in goal)
