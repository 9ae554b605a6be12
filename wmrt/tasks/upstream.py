"""Loading stable-worldmodel's simulators without the five seconds that importing the whole package takes."""

import os
import sys
import threading
import warnings
from collections.abc import Generator
from contextlib import contextmanager
from functools import reduce
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from operator import getitem
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from wmrt.errors import Error

PACKAGE = "stable_worldmodel"
INSTALL = "pip install 'wmrt[sim]' && pip install --no-deps dm-control ogbench"

_lock = threading.Lock()


def load(task: str, *names: str) -> list[ModuleType]:
    """Modules under `stable_worldmodel.envs`, such as `two_room.env`."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # pygame greets on stdout
    try:
        with _lock, _bare_packages(names[0].partition(".")[0]):
            modules = [import_module(f"{PACKAGE}.envs.{name}") for name in names]
    except ModuleNotFoundError as error:
        raise Error(f"The {task} simulator needs {error.name}. Run: {INSTALL}") from error
    warnings.filterwarnings("ignore", module="gymnasium.spaces.box")  # remarks on the simulators' dtypes
    return modules


@contextmanager
def _bare_packages(family: str) -> Generator[None]:
    """Stand in for the packages above a simulator, then leave no trace, so that a later import is whole."""
    if PACKAGE in sys.modules:
        yield
        return
    try:
        spec = find_spec(PACKAGE)
        for child in ("envs", family, ""):
            if spec is None:
                raise ModuleNotFoundError(name="stable-worldmodel")
            sys.modules[spec.name] = module_from_spec(spec)
            if child:
                spec = PathFinder.find_spec(f"{spec.name}.{child}", spec.submodule_search_locations)
        # The data policies take only an empty base class from this module, which imports torchvision.
        policy = sys.modules[f"{PACKAGE}.policy"] = ModuleType(f"{PACKAGE}.policy")
        vars(policy)["BasePolicy"] = object
        import_module(f"{PACKAGE}.utils")  # the simulators reach it as an attribute
        yield
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == PACKAGE]:
            del sys.modules[name]


def pool_of_one(env: Any) -> SimpleNamespace:
    """`env` as the pool of environments that the data policies act in."""
    return SimpleNamespace(envs=[env], num_envs=1, action_space=np.empty((1, *env.action_space.shape)))


@contextmanager
def varied(env: Any, factor: str, seed: int) -> Generator[np.ndarray]:
    """Give a factor of variation, such as `agent.color`, a value from its range for the block."""
    space = reduce(getitem, factor.split("."), env.variation_space)
    usual = space.value
    space.seed(seed)
    try:
        yield space.sample()
    finally:
        space._value = usual
