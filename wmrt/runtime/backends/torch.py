"""PyTorch on a GPU, with each branch of a layer compiled."""

import logging
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from wmrt.errors import Error
from wmrt.kernels.cuda import GpuBuffer
from wmrt.kernels.driver import Stream
from wmrt.kernels.torch_gpu import why_no_compile
from wmrt.model.graphs import Network
from wmrt.model.kinds import predictor_of
from wmrt.network.ops import Precision
from wmrt.network.torch_ops import TorchOps, torch_weights
from wmrt.runtime.backends.base import Work
from wmrt.runtime.backends.gpu import GpuBackend
from wmrt.runtime.bundle import Bundle

DEVICE = "cuda:0"

log = logging.getLogger(__name__)


@cache
def compiled(rollout: type) -> type:
    """A predictor's planning form, with each of its `branches` compiled."""

    def branch(plain: Callable[..., Any]) -> Callable[..., Any]:
        fast = torch.compile(plain, fullgraph=True)

        def run(self: Any, layer: Any, *rest: Any) -> Any:
            """Only the number of rows is left open, so layers and population sizes share what is compiled."""
            leaves = tree_leaves(rest)
            if len(leaves[0]) == 1:  # torch would compile it all again for this size, which is not worth it
                return plain(self, layer, *rest)
            for leaf in leaves:
                if isinstance(leaf, Tensor):
                    torch._dynamo.maybe_mark_dynamic(leaf, 0)
            with torch._dynamo.config.patch(recompile_limit=256):  # a few for each number of tokens
                return fast(self, layer, *rest)

        return run

    branches = {name: branch(getattr(rollout, name)) for name in vars(rollout)["branches"]}
    return type(f"Compiled{rollout.__name__}", (rollout,), branches)


class TorchBackend(GpuBackend):
    def __init__(self, bundle: Bundle, precision: Precision, threads: int) -> None:
        super().__init__(bundle, precision, threads)
        self.ops = TorchOps(batching=True)
        with self.active(), self.scope():
            dtype = torch.float16 if precision == "fp16" else torch.float32
            self.weights = torch_weights(bundle.weights, DEVICE, dtype)
            self.rollout = self.make_rollout()

    def make_rollout(self) -> Callable[..., Tensor]:
        if reason := why_no_compile(self.card):
            log.warning("The torch backend is not compiled, and so is slower. %s", reason)
        plain = predictor_of(self.spec.architecture, "planning").Rollout
        return (plain if reason else compiled(plain))(self.ops, self.weights, self.spec.architecture)

    @contextmanager
    def scope(self) -> Generator[None]:
        """The driver's stream, whatever the caller has set for torch."""
        try:
            with (
                torch.cuda.device(DEVICE),
                torch.cuda.stream(torch.cuda.ExternalStream(self.driver.stream, DEVICE)),
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast("cuda", enabled=False),
            ):
                yield
        except torch.OutOfMemoryError as error:
            raise Error("The GPU is out of memory. Free some, or lower samples or the horizon.") from error

    def compute(self, network: Network, inputs: Sequence[Tensor], output: Tensor) -> None:
        if network.kind == "rollout":
            result = self.rollout(inputs[0], inputs[1], network.history, network.horizon)
        else:
            result = network.apply(self.ops, self.weights, self.spec, *inputs)
        output.copy_(result.reshape(output.shape))

    def bind(self, network: Network, inputs: Sequence[GpuBuffer], output: GpuBuffer) -> Work:
        with self.scope():
            *tensors, target = (torch.as_tensor(each, device=DEVICE) for each in (*inputs, output))

        def work() -> None:
            with self.scope():
                self.compute(network, tensors, target)

        return work

    def record(self, work: Work) -> Work:
        """torch's own capture, so that it keeps the memory that the graph uses.

        Graphs share neither a pool nor a stream. torch cannot reuse a pool whose graphs have all gone, and
        when a graph goes, so does the cuBLAS workspace of the stream that it was recorded on.
        """

        def launch() -> None:
            with self.scope():
                held.graph.replay()

        self.driver.synchronise()
        torch.cuda.empty_cache()  # the pools of dropped graphs, which torch cannot release during a capture
        held = self.hold(launch, stream=Stream(), graph=torch.cuda.CUDAGraph())
        with self.driver.on(held.stream), self.scope():
            held.graph.capture_begin(capture_error_mode="thread_local")
            try:
                work()
            finally:
                held.graph.capture_end()
        return launch
