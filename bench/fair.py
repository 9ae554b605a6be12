"""Giving stable-worldmodel (SWM) its fastest kernels.

PyTorch's MKL takes a slow path on processors that are not Intel's, which would flatter wmrt, whose planner
does not use MKL. A tiny library, loaded before torch, can tell MKL that the processor is Intel's. What helps
depends on the processor and on MKL's version, and the wrong one is four times slower, so each is timed.
"""

import os
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

from wmrt.files import cached_file

INTEL = "int mkl_serv_intel_cpu_true() { return 1; } int mkl_serv_intel_cpu() { return 1; }"
SHIMS = ("", INTEL, INTEL + " int mkl_serv_cpuiszen() { return 0; }")
PRODUCT = """
import timeit, torch
x, weight = torch.randn(900, 192), torch.randn(2048, 192)
print(min(timeit.repeat(lambda: torch.nn.functional.linear(x, weight), number=5, repeat=20)))
"""


def preloading(source: str) -> dict[str, str]:
    def compile_to(path: Path) -> None:
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source.encode(), check=True)

    name = f"mkl-{sha256(source.encode()).hexdigest()[:8]}.so"
    return os.environ | {"LD_PRELOAD": str(cached_file("bench", name, compile_to)) if source else ""}


def relaunch() -> None:
    """Run this command again with the fastest of them, unless `LD_PRELOAD` is set."""

    def seconds(environment: dict[str, str]) -> float:
        return float(subprocess.check_output([sys.executable, "-c", PRODUCT], env=environment))

    if "LD_PRELOAD" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, min(map(preloading, SHIMS), key=seconds))
