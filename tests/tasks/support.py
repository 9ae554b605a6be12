"""Small collected datasets, and what happens where a simulator is missing."""

import os
from functools import cache

import pytest

from wmrt import Error
from wmrt.data import open_dataset
from wmrt.data.collect import cached_dataset
from wmrt.tasks import get_task

TASKS = ("tworoom", "pusht", "reacher", "cube")
EPISODES = {"tworoom": 12, "pusht": 4, "reacher": 3, "cube": 3}


def unavailable(reason):
    """A skip on a user's machine, and a failure in CI, which must run everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def simulator(name, render=None):
    task = get_task(name)
    try:
        built = task.simulator(render or task.renders[-1])
        built.render()
    except Error as error:
        unavailable(str(error))
    return built


@cache
def dataset(name, pixels=True):
    """32 px frames, drawn the cheapest way."""
    simulator(name)
    return open_dataset(
        cached_dataset(name, size=32 if pixels else 8, episodes=EPISODES[name], pixels=pixels)
    )


def longest(data):
    """The first row of the longest episode. TwoRoom's can be very short."""
    return data.offsets[data.lengths.argmax()]
