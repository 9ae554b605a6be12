"""What Reacher and Cube share: choosing a headless GL, drawing, and setting states aside."""

import atexit
import copy
import os
import sys
from ctypes.util import find_library
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import numpy as np

from wmrt.errors import Error, first_line
from wmrt.tasks import upstream
from wmrt.tasks.base import FAST, STANDARD, Simulator

SIZES = {STANDARD: 224, FAST: 128}
NO_GL = (
    "MuJoCo cannot draw without OpenGL ({cause}). On Debian or Ubuntu, run: "
    "apt install libegl1 libegl-mesa0 libgl1-mesa-dri libgl1"
)


def load(task: str, *names: str) -> list[ModuleType]:
    """`upstream.load`, after choosing a GL that needs no display. MuJoCo reads the choice at import."""
    if sys.platform == "linux" and not os.environ.get("MUJOCO_GL"):
        found = (name.lower() for name in ("EGL", "OSMesa") if find_library(name))
        os.environ["MUJOCO_GL"] = next(found, "disable")  # with no GL, the physics still runs
    if find_spec("triton"):
        # Mesa makes its LLVM's symbols global, and Triton, which has another LLVM and which torch imports
        # on its own, crashes the process if it is loaded afterwards.
        import_module("triton")
    try:
        return upstream.load(task, *names)
    except (ImportError, AttributeError, RuntimeError, OSError) as error:  # how PyOpenGL misses a library
        cause = f"MUJOCO_GL={os.environ.get('MUJOCO_GL', '')}: {first_line(error)}"
        raise Error(NO_GL.format(cause=cause)) from error


class MujocoSimulator(Simulator):
    """A compiled model and its data. The state is `qpos` and `qvel`, joined."""

    _env: Any

    def __init__(self, model: Any, data: Any, camera: int | str, render: str) -> None:
        import mujoco

        self._mujoco, self._model, self._data = mujoco, model, data
        self._camera, self._render = camera, render
        self._option = mujoco.MjvOption()

    def restore(self, state: np.ndarray) -> None:
        self._mujoco.mj_resetData(self._model, self._data)
        self._data.qpos[:], self._data.qvel[:] = np.split(state, [self._model.nq])
        self._mujoco.mj_forward(self._model, self._data)

    def render(self) -> np.ndarray:
        self._renderer.update_scene(self._data, self._camera, self._option)
        return self._renderer.render()

    def render_varied(self, factor: str, seed: int) -> np.ndarray:
        """The environments compile their model again for this. Here, the compiled one is repainted."""
        colours, rows = self._painted(factor)
        usual = colours.copy()
        with upstream.varied(self._env, factor, seed) as value:
            colours[rows, :3] = np.ravel(value)[:3]
        try:
            return self.render()
        finally:
            colours[:] = usual

    def _painted(self, factor: str) -> tuple[np.ndarray, Any]:
        """The model's table of colours that a factor sets, and its rows there."""
        raise NotImplementedError

    def sensors(self) -> dict[str, np.ndarray]:
        return {"qpos": self._data.qpos.copy(), "qvel": self._data.qvel.copy()}

    def suspend(self) -> Any:
        return copy.copy(self._data)

    def resume(self, episode: Any) -> None:
        self._mujoco.mj_copyData(self._data, self._model, episode)

    @cached_property
    def _renderer(self) -> Any:
        if os.environ.get("MUJOCO_GL") == "disable":
            raise Error(NO_GL.format(cause="neither EGL nor OSMesa is in use"))
        if self._render == FAST:
            quality = self._model.vis.quality
            quality.offsamples, quality.shadowsize = 0, 0
            quality.numslices, quality.numstacks, quality.numquads = 12, 4, 1
        try:
            renderer = self._mujoco.Renderer(self._model, SIZES[self._render], SIZES[self._render])
        except Exception as error:  # each GL backend has exceptions of its own
            raise Error(NO_GL.format(cause=first_line(error))) from error
        atexit.register(renderer.close)  # before EGL shuts down
        if self._render == FAST:
            flags = self._mujoco.mjtRndFlag
            for flag in (flags.mjRND_SHADOW, flags.mjRND_REFLECTION, flags.mjRND_SKYBOX):
                renderer.scene.flags[flag] = False
        return renderer
