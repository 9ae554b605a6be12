"""The CUDA sources, compiled for one kind of GPU and cached. Compiling needs no GPU."""

from hashlib import sha256
from pathlib import Path

from wmrt.errors import Error
from wmrt.files import cached
from wmrt.kernels.card import Card
from wmrt.kernels.costs import TWINS
from wmrt.kernels.device import MAX_HORIZON, MAX_SAMPLES

KERNELS = ("spread", "sample", "refit", "project", "expand", "limit", *TWINS)
CUDA_12 = "pip install 'cuda-bindings<13' nvidia-cuda-nvrtc-cu12"


def source() -> str:
    limits = f"#define MAX_SAMPLES {MAX_SAMPLES}\n#define MAX_HORIZON {MAX_HORIZON}\n"
    return limits + "".join(path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.cu")))


def why_unavailable(card: Card) -> str | None:
    """Why the installed NVRTC cannot make kernels that this card and its driver run."""
    from cuda.bindings import __version__, nvrtc

    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError:  # the bindings load the NVRTC of their own major version
        suffix = "-cu12" if __version__.startswith("12.") else ""
        return f"NVRTC is missing: pip install nvidia-cuda-nvrtc{suffix}"
    targets = nvrtc.nvrtcGetSupportedArchs()[1]
    if card.capability not in targets:
        cure = "Use a newer card."
        if card.capability > min(targets):
            cure = "Upgrade it: pip install --upgrade cuda-bindings nvidia-cuda-nvrtc"
        elif major > 12 and card.capability >= 50:
            cure = f"CUDA 12 does: {CUDA_12}"
        return f"NVRTC {major}.{minor} does not serve sm_{card.capability}. {cure}"
    return card.why_too_old("NVRTC", major, f"use CUDA 12's: {CUDA_12}")


def cubin(capability: int) -> bytes:
    """The kernels for a compute capability such as 89."""
    from cuda.bindings import nvrtc

    code = source().encode()
    _, major, minor = nvrtc.nvrtcVersion()

    def build() -> bytes:
        _, program = nvrtc.nvrtcCreateProgram(code, b"wmrt.cu", 0, [], [])
        try:
            options = [f"--gpu-architecture=sm_{capability}".encode()]
            if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
                log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
                nvrtc.nvrtcGetProgramLog(program, log)
                raise Error(f"NVRTC cannot compile for sm_{capability}: {log[:-1].decode().strip()}")
            binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
            nvrtc.nvrtcGetCUBIN(program, binary)
            return bytes(binary)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    return cached("kernels", f"{sha256(code).hexdigest()[:16]}-{major}.{minor}-sm{capability}.cubin", build)
