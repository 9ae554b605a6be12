"""What this machine has, what works on it, and what to install for the rest."""

import platform
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wmrt.cores import cores
from wmrt.errors import Error, first_line
from wmrt.kernels import nvrtc
from wmrt.kernels.card import NoCardError, card
from wmrt.kernels.torch_gpu import why_no_compile, why_no_torch
from wmrt.runtime.backends import BACKENDS, why_unavailable
from wmrt.runtime.bundle import Bundle
from wmrt.runtime.inputs import made_up
from wmrt.runtime.planner import Planner
from wmrt.tasks.upstream import INSTALL

# A purpose, its libraries, and the cure. Of names joined by "|", any one will do.
_LIBRARIES = (
    ("planning", ("numpy", "onnx", "onnxruntime-gpu|onnxruntime"), "pip install onnx onnxruntime"),
    ("training and export", ("torch", "h5py"), "pip install torch h5py"),
    ("GPU kernels", ("cuda-bindings",), "pip install cuda-bindings nvidia-cuda-nvrtc"),
    ("Triton", ("triton",), "pip install triton"),
    ("TensorRT for RTX cards", ("tensorrt-rtx-cu13|tensorrt-rtx-cu12",), "pip install tensorrt-rtx"),
    ("TensorRT for other cards", ("tensorrt",), "pip install tensorrt"),
    ("TwoRoom", ("stable-worldmodel",), "pip install stable-worldmodel"),
    ("PushT", ("pygame-ce", "pymunk", "shapely"), INSTALL),
    ("Reacher and Cube", ("mujoco", "dm-control", "ogbench"), INSTALL),
    ("clusters", ("distributed",), "pip install 'wmrt[cluster]'"),
)
_DRAW = """
import os, sys, wmrt, wmrt.tasks
try:
    wmrt.tasks.get_task("reacher").simulator().render()
except wmrt.Error as error:
    sys.exit(str(error))
print(os.environ.get("MUJOCO_GL", "the display"))
"""
_DRAW_SECONDS = 120


class Finding(NamedTuple):
    ok: bool
    detail: str  # what was found, or else the cause and the cure


def processor() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return name


def system() -> dict[str, Finding]:
    return {
        "Python": Finding(True, f"{platform.python_version()} on {platform.platform()}"),
        "CPU": Finding(True, f"{processor()}, {cores()} cores"),
        "GPU": _gpu(),
        "Training": _training(),
        "OpenGL": _opengl(),
    }


def _gpu() -> Finding:
    try:
        found = card()
    except Error as error:
        return Finding(False, str(error))
    reason = nvrtc.why_unavailable(found)
    return Finding(not reason, f"{found}. {reason}" if reason else str(found))


def _training() -> Finding:
    try:
        reason = why_no_torch(card())
    except NoCardError:
        return Finding(True, "on the CPU")
    except Error as error:
        reason = str(error)
    if reason:
        return Finding(False, f"On the CPU, and not on the card. {reason}")
    slow = why_no_compile(card())
    return Finding(True, f"on the GPU, and not compiled. {slow}" if slow else "on the GPU")


def _opengl() -> Finding:
    """Draw a frame in another process, which a broken GL can abort."""
    try:
        drawn = subprocess.run(
            [sys.executable, "-c", _DRAW], capture_output=True, errors="replace", timeout=_DRAW_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Finding(False, f"MuJoCo drew nothing in {_DRAW_SECONDS} s. Try MUJOCO_GL=osmesa.")
    if drawn.returncode:
        return Finding(
            False, drawn.stderr.strip().rpartition("\n")[2] or "MuJoCo crashed. Try MUJOCO_GL=osmesa."
        )
    return Finding(True, f"MuJoCo draws with {drawn.stdout.splitlines()[-1]}")


def _installed(names: str) -> list[str]:
    found = []
    for name in names.split("|"):
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return found


def libraries() -> dict[str, Finding]:
    findings = {}
    for purpose, needed, cure in _LIBRARIES:
        found = {names: _installed(names) for names in needed}
        missing = [names.rpartition("|")[2] for names, each in found.items() if not each]
        clashing = [names.split("|") for names, each in found.items() if len(each) > 1]
        if missing:
            findings[purpose] = Finding(False, f"No {', '.join(missing)}: {cure}")
        elif clashing:
            cure = f"pip uninstall {' '.join(clashing[0])}, then pip install {clashing[0][0]}"
            findings[purpose] = Finding(False, f"{' and '.join(clashing[0])} overwrite each other: {cure}")
        else:
            findings[purpose] = Finding(True, ", ".join(each[0] for each in found.values()))
    return findings


def backends(bundle: Bundle) -> dict[str, Finding]:
    """Load `bundle` on each backend, which checks a GPU's against PyTorch, and make one plan."""
    obs, goal = (made_up(bundle.manifest.spec, np.random.default_rng(seed)) for seed in range(2))
    findings = {}
    for name in BACKENDS:
        if reason := why_unavailable(name):
            findings[name] = Finding(False, reason)
            continue
        try:
            planner = Planner(bundle, backend=name)
            planner.plan(obs, goal)
            findings[name] = Finding(True, f"plans in {planner.precision}")
        except Exception as error:  # a broken installation raises anything, and reporting it is the job
            findings[name] = Finding(False, first_line(error))
    return findings
