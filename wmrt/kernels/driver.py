"""The few CUDA driver calls that planning makes, on one stream of the first visible GPU."""

import ctypes
import gc
import threading
import weakref
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np

from wmrt.errors import Error
from wmrt.kernels import nvrtc
from wmrt.kernels.card import card, checked

Argument = ctypes.c_void_p | ctypes.c_int | ctypes.c_float

_capturing = threading.RLock()


class Gpu:
    """What a process shares: the card's primary context, as torch and TensorRT do, and the kernels."""

    def __init__(self) -> None:
        from cuda.bindings import driver as cuda

        self.cuda, self.card = cuda, card()
        if reason := nvrtc.why_unavailable(self.card):
            raise Error(reason)
        self.context = checked(cuda.cuDevicePrimaryCtxRetain(checked(cuda.cuDeviceGet(0))))
        module = self.call("cuModuleLoadData", nvrtc.cubin(self.card.capability))
        self.kernels = {
            name: self.call("cuModuleGetFunction", module, name.encode()) for name in nvrtc.KERNELS
        }

    @contextmanager
    def current(self) -> Generator[None]:
        """Make the context this thread's for a while. A caller on another GPU then returns to its own."""
        checked(self.cuda.cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            self.cuda.cuCtxPopCurrent()

    def call(self, name: str, *arguments: Any) -> Any:
        """A driver call, from any thread."""
        with self.current():
            return checked(getattr(self.cuda, name)(*arguments))

    def release_with(self, owner: object, name: str, handle: Any) -> None:
        """Make the driver call `name` on `handle` when `owner` goes."""

        def release() -> None:
            with suppress(Error):  # after a fault every call fails, and the caller has heard of the first
                self.call(name, handle)

        weakref.finalize(owner, release).atexit = False


@cache
def gpu() -> Gpu:
    """The GPU, or an error that says why it cannot be used."""
    return Gpu()


class Stream:
    def __init__(self) -> None:
        self.handle = int(gpu().call("cuStreamCreate", gpu().cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
        gpu().release_with(self, "cuStreamDestroy", self.handle)


class Allocation:
    """GPU memory that is freed with its last reference."""

    def __init__(self, size: int) -> None:
        self.pointer = int(gpu().call("cuMemAlloc", max(size, 1)))
        gpu().release_with(self, "cuMemFree", self.pointer)


@contextmanager
def undisturbed() -> Generator[None]:
    """For a capture, which would end if the collector freed an old buffer. One thread captures at a time."""
    with _capturing:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


class Driver:
    """Copies, launches and graphs, in order on one stream."""

    def __init__(self) -> None:
        self.gpu, self._stream = gpu(), Stream()

    @property
    def stream(self) -> int:
        return self._stream.handle

    @contextmanager
    def on(self, stream: Stream) -> Generator[None]:
        """Put work on another stream for a while."""
        own, self._stream = self._stream, stream
        try:
            yield
        finally:
            self._stream = own

    def allocate(self, size: int) -> Allocation:
        return Allocation(size)

    def upload(self, pointer: int, array: np.ndarray) -> None:
        """The driver has taken its copy of `array`, which is in pageable memory, when this returns."""
        self.gpu.call("cuMemcpyHtoDAsync", pointer, array.ctypes.data, array.nbytes, self.stream)

    def download(self, array: np.ndarray, pointer: int) -> None:
        self.gpu.call("cuMemcpyDtoHAsync", array.ctypes.data, pointer, array.nbytes, self.stream)
        self.synchronise()

    def synchronise(self) -> None:
        self.gpu.call("cuStreamSynchronize", self.stream)

    def launch(self, kernel: str, blocks: int, threads: int, arguments: Sequence[Argument]) -> None:
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        shape = (blocks, 1, 1, threads, 1, 1)
        function = self.gpu.kernels[kernel]
        self.gpu.call("cuLaunchKernel", function, *shape, 0, self.stream, ctypes.addressof(pointers), 0)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record what `work` puts on the stream as one CUDA graph, and return its launch."""
        call, mode = self.gpu.call, self.gpu.cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call("cuStreamBeginCapture", self.stream, mode)
        try:
            work()
        except BaseException:
            with suppress(Error):  # ending a broken capture fails too, and that would hide the cause
                call("cuGraphDestroy", call("cuStreamEndCapture", self.stream))
            raise
        graph = call("cuStreamEndCapture", self.stream)
        try:
            executable = call("cuGraphInstantiate", graph, 0)
        finally:
            call("cuGraphDestroy", graph)
        stream = self._stream

        def launch() -> None:
            call("cuGraphLaunch", executable, stream.handle)

        self.gpu.release_with(launch, "cuGraphExecDestroy", executable)
        return launch
