import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.cases import CASES, Case, compare
from tests.kernels.host_driver import HostDriver
from wmrt.errors import Error
from wmrt.kernels import nvrtc
from wmrt.kernels.driver import Driver


@pytest.mark.parametrize("capability", [75, 86, 89, 90, 120])
def test_every_kernel_compiles(capability):
    binary = nvrtc.cubin(capability)
    assert binary.startswith(b"\x7fELF")
    assert all(f".text.{name}".encode() in binary for name in nvrtc.KERNELS)


def test_an_unknown_card_is_named():
    with pytest.raises(Error, match="cannot compile for sm_13"):
        nvrtc.cubin(13)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_kernels_match_numpy_on_the_host(case, descending):
    compare(HostDriver(descending), case)


@given(st.data())
def test_kernels_match_numpy_at_any_size(data):
    def up_to(most, least=1):
        return data.draw(st.integers(least, most))

    samples = up_to(40, 2)
    elites = up_to(samples)
    sizes = (up_to(4), samples, elites, up_to(9), up_to(7), up_to(70), up_to(3))
    case = Case(
        *sizes,
        bool(up_to(1, 0)),
        up_to(min(elites, samples - 1), 0),
        up_to(3, 0),
        bool(up_to(1, 0)),
        up_to(2, 0),
    )
    compare(HostDriver(data.draw(st.booleans())), case, up_to(100))


@pytest.mark.parametrize("barrier", range(3))
def test_a_missing_barrier_would_show(barrier):
    pieces = nvrtc.source().split("__syncthreads();")
    source = "__syncthreads();".join(pieces[: barrier + 1]) + "__syncthreads();".join(pieces[barrier + 1 :])
    with pytest.raises(AssertionError):
        for descending in (False, True):
            compare(HostDriver(descending, source=source), Case(samples=40, elites=8, latent_dim=4))


def run_cases(mode, *wrapper, **environment):
    command = [*wrapper, sys.executable, "-m", "tests.kernels.cases", mode]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_kernels_are_clean_under_address_sanitizer():
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    clean = run_cases("asan", **environment)
    assert (clean.returncode, clean.stdout) == (0, f"{len(CASES)} cases agree\n"), clean.stderr
    assert "heap-buffer-overflow" in run_cases("asan-overrun", **environment).stderr


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_kernels_match_numpy_on_the_gpu(case):
    compare(Driver(), case)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="compute-sanitizer is missing")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck", "synccheck"])
def test_kernels_are_clean_under_compute_sanitizer(tool):
    result = run_cases("gpu", "compute-sanitizer", "--tool", tool, "--error-exitcode", "9")
    assert result.returncode == 0 and "cases agree" in result.stdout, result.stdout + result.stderr
