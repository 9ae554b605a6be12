"""Building TensorRT engines, with either `tensorrt-rtx` (which needs no GPU to build) or `tensorrt`."""

import logging
import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from hashlib import sha256
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

from wmrt import __version__
from wmrt.cores import cores
from wmrt.errors import Error, first_line
from wmrt.files import cached
from wmrt.kernels.card import Card, find_card
from wmrt.model.graphs import REVISION, Network, gpu_ops, onnx_model
from wmrt.network.ops import Precision
from wmrt.runtime.backends.gpu import GpuBackend
from wmrt.runtime.bundle import Bundle, Engines, Sizes

TURING = 75
RTX_CAPABILITIES = (TURING, 80, 86, 89, 120, 121)
JETSON_CAPABILITIES = (87, 110)
USUAL_ROWS = {"encoder": 2, "rollout": 300, "proposal": 1, "readout": 1500, "value": 320}
MOST_BUILDERS = 4  # each takes about 1 GB at the published size

log = logging.getLogger(__name__)


def _library(capability: int | None, precision: Precision) -> str | None:
    """The installed library that serves a card. With no card, TensorRT-RTX builds for any since Ampere."""
    rtx = capability in (None, *RTX_CAPABILITIES) and (capability, precision) != (TURING, "fp32")
    if rtx and find_spec("tensorrt_rtx"):
        return "tensorrt_rtx"
    return "tensorrt" if capability and capability >= TURING and find_spec("tensorrt") else None


def _why_no_library(capability: int | None, precision: Precision) -> str:
    if capability and capability < TURING:
        return "TensorRT needs a Turing (RTX 20) or later card."
    if capability in JETSON_CAPABILITIES:
        return "JetPack's TensorRT is not in sight. Make the environment with venv --system-site-packages."
    if (capability, precision) == (TURING, "fp32"):
        return "TensorRT-RTX has no fp32 on an RTX 20. The full library has: pip install tensorrt"
    if capability in (None, *RTX_CAPABILITIES) and platform.machine().lower() in ("x86_64", "amd64"):
        return "TensorRT is missing: pip install tensorrt-rtx"
    return "This card needs the full TensorRT library: pip install tensorrt"


def why_no_tensorrt(card: Card, precision: Precision) -> str | None:
    library = _library(card.capability, precision)
    if library is None:
        return _why_no_library(card.capability, precision)
    if not any(metadata.distributions(name=f"{library}_cu13")):
        return card.why_too_old("TensorRT", 12, "")
    name = library.replace("_", "-")
    parts = " ".join(name + part for part in ("", "-cu13", "-cu13-libs", "-cu13-bindings"))
    return card.why_too_old("TensorRT", 13, f"use CUDA 12's: pip uninstall {parts}; pip install {name}-cu12")


def _target(precision: Precision) -> int | None:
    """This machine's card if a library here can build for it, and else any RTX card since Ampere."""
    card = find_card()
    return card.capability if card and not why_no_tensorrt(card, precision) else None


def installed() -> bool:
    """Whether this machine can build engines."""
    return _library(_target("fp16"), "fp16") is not None


@cache
def _load(name: str) -> tuple[Any, Any]:
    """The library, and the one logger that it wants a process to have."""
    try:
        trt = import_module(name)
    except (ImportError, OSError) as error:
        raise Error(f"{name} does not load: {first_line(error)}") from error
    return trt, trt.Logger(trt.Logger.ERROR)


class Toolchain:
    """The TensorRT library for a compute capability. With None, engines serve every RTX card since Ampere."""

    def __init__(self, capability: int | None, precision: Precision) -> None:
        name = _library(capability, precision)
        if name is None:
            raise Error(_why_no_library(capability, precision))
        self.trt, self.logger = _load(name)
        self.rtx, self.turing = name == "tensorrt_rtx", capability == TURING
        self.identity = Engines(
            library=name,
            version=self.trt.__version__,
            target="RTX" if self.rtx and not self.turing else f"sm_{capability}",
            precision=precision,
            graphs=REVISION,
        )

    def build(self, bundle: Bundle, network: Network) -> bytes:
        trt, spec = self.trt, bundle.manifest.spec
        builder = trt.Builder(self.logger)
        graph = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(graph, self.logger)
        model = onnx_model(
            network, spec, gpu_ops(bundle.weights, self.identity.precision)
        ).SerializeToString()
        if not parser.parse(model):
            raise Error(f"TensorRT cannot read the {network.kind} graph: {parser.get_error(0).desc()}")
        config = builder.create_builder_config()
        config.clear_flag(trt.BuilderFlag.TF32)  # fp32 means fp32
        if self.rtx:
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or a CUDA graph cannot record it
            if self.turing:
                config.num_compute_capabilities = 1
                config.set_compute_capability(trt.ComputeCapability.SM75, 0)
        profile = builder.create_optimization_profile()
        most = GpuBackend.most_rows(spec, network)
        for name, (shape, _) in network.inputs(spec).items():
            profile.set_shape(
                name, *((rows, *shape) for rows in (1, min(USUAL_ROWS[network.kind], most), most))
            )
        config.add_optimization_profile(profile)
        engine = builder.build_serialized_network(graph, config)
        if engine is None:
            raise Error(f"TensorRT could not build the {network.kind} engine; its own message is above.")
        return bytes(engine)

    def key(self, bundle: Bundle, network: Network) -> str:
        parts = (__version__, bundle.fingerprint, Sizes.of(bundle.manifest.spec), self.identity, network)
        return sha256(repr(parts).encode()).hexdigest()[:24]

    def engine(self, bundle: Bundle, network: Network, announce: bool = False) -> bytes:
        """An engine from the cache, which is built the first time."""

        def build() -> bytes:
            if announce:
                log.info("Building a TensorRT engine for the %s. It is cached for next time.", network.kind)
            return self.build(bundle, network)

        return cached("engines", f"{self.key(bundle, network)}.engine", build)


def with_engines(bundle: Bundle, precision: Precision) -> Bundle:
    """`bundle` as a `.trt` file holds it: with every engine that its planner and its controller run."""
    toolchain, networks = Toolchain(_target(precision), precision), bundle.networks
    # The full library times its kernels on the GPU, so its builds must not overlap.
    with ThreadPoolExecutor(min(cores(), MOST_BUILDERS) if toolchain.rtx else 1) as builders:
        engines = builders.map(partial(toolchain.engine, bundle), networks)
        by_name = dict(zip(map(str, networks), engines, strict=True))
    return replace(bundle.changed(engines=toolchain.identity), engines=by_name)
