"""What every backend is: a device, and a way to run the networks on its buffers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar

import numpy as np

from wmrt.kernels.device import MAX_HORIZON, MAX_SAMPLES, Buffer, Device
from wmrt.model.graphs import Network
from wmrt.network.ops import Precision
from wmrt.runtime.bundle import Bundle
from wmrt.spec import Spec

Work = Callable[[], None]


class Backend(ABC):
    device: Device
    on_gpu: ClassVar[bool] = False  # if so, graphs are recorded, checked when new, and worth reusing
    # What one call may hold, which bounds memory: action blocks in a rollout, and patches in the encoder.
    most_blocks: ClassVar[int]
    most_patches: ClassVar[int] = 2**17

    def __init__(self, bundle: Bundle, precision: Precision, threads: int) -> None:
        self.bundle, self.spec = bundle, bundle.manifest.spec
        self.precision, self.threads = precision, threads

    @abstractmethod
    def bind(self, network: Network, inputs: Sequence[Buffer], output: Buffer) -> Work:
        """The work of running `network` on these buffers. `output` may group its rows in any way."""

    def preload(self, networks: Sequence[Network]) -> None:  # noqa: B027
        """These are about to be bound. A backend may get them ready side by side."""

    def active(self) -> AbstractContextManager[None]:
        """The block within which this thread may use the backend."""
        return nullcontext()

    def capture(self, work: Work) -> Work | None:
        """A faster way to repeat `work`, if there is one."""
        return None

    @classmethod
    def most_rows(cls, spec: Spec, network: Network) -> int:
        """The most rows of one call. It is never too few for one environment's search."""
        if network.kind == "encoder":
            patches = spec.architecture.patches * max(1, len(spec.cameras))
            return max(spec.architecture.window + 1, cls.most_patches // patches)
        if network.kind in ("readout", "value"):
            return max(MAX_SAMPLES * MAX_HORIZON, cls.most_blocks)
        return max(MAX_SAMPLES, cls.most_blocks // (network.history - 1 + network.horizon))

    def upload(self, array: np.ndarray) -> Buffer:
        buffer = self.device.empty(array.shape, array.dtype.type)
        self.device.write(buffer, array)
        return buffer

    def run(self, network: Network, *inputs: np.ndarray) -> np.ndarray:
        """`network` once, on arrays of up to `most_rows` rows."""
        return Call(self, network, len(inputs[0]))(*inputs)


class Call:
    """A network bound to buffers of its own, for up to `rows` rows."""

    def __init__(self, backend: Backend, network: Network, rows: int) -> None:
        self.device, spec = backend.device, backend.spec
        self.inputs = [
            self.device.empty((rows, *shape), kind) for shape, kind in network.inputs(spec).values()
        ]
        self.output = self.device.empty((rows, *network.output(spec)))
        self.work = backend.bind(network, self.inputs, self.output)
        self.launch: Work | None = None  # `work`, recorded

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        """Spare rows are computed on whatever they last held, and dropped."""
        rows = len(arrays[0])
        for buffer, array in zip(self.inputs, arrays, strict=True):
            self.device.write(buffer[:rows], array)
        (self.launch or self.work)()
        return self.device.read(self.output[:rows])
