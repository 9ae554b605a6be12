"""wmrt: a trainer and planning runtime for JEPA world models.

Public names load on first use, so that importing wmrt costs nothing and planning never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wmrt.errors import Error as Error

if TYPE_CHECKING:
    from wmrt.data.writer import Writer as Writer
    from wmrt.images import read_image as read_image
    from wmrt.runtime.control.controller import Controller as Controller
    from wmrt.runtime.control.status import Status as Status
    from wmrt.runtime.planner import Plan as Plan
    from wmrt.runtime.planner import Planner as Planner
    from wmrt.runtime.solvers import CEM as CEM
    from wmrt.runtime.solvers import ICEM as ICEM
    from wmrt.runtime.solvers import MPPI as MPPI
    from wmrt.runtime.solvers import Adam as Adam
    from wmrt.runtime.solvers import SwmCEM as SwmCEM
    from wmrt.runtime.solvers import SwmICEM as SwmICEM

__version__ = "0.1.0"

_HOMES = {
    "Planner": "runtime.planner",
    "Plan": "runtime.planner",
    "Controller": "runtime.control.controller",
    "Status": "runtime.control.status",
    "Writer": "data.writer",
    "read_image": "images",
    **dict.fromkeys(("CEM", "ICEM", "MPPI", "SwmCEM", "SwmICEM", "Adam"), "runtime.solvers"),
}


def __dir__() -> list[str]:
    return ["Error", "costs", "swm", "__version__", *_HOMES]


def __getattr__(name: str) -> Any:
    if name in ("costs", "swm"):
        return import_module(f"wmrt.{name}")
    if name in _HOMES:
        return getattr(import_module(f"wmrt.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'wmrt' has no attribute {name!r}")
