"""ONNX Runtime's CUDA provider, bound to the planner's buffers and stream."""

import ctypes
import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import EPFail, Fail, RuntimeException

from wmrt.errors import Error, first_line
from wmrt.kernels.cuda import GpuBuffer
from wmrt.model.graphs import OUTPUT, Network, gpu_ops, onnx_model
from wmrt.network.ops import Precision
from wmrt.runtime.backends.base import Work
from wmrt.runtime.backends.gpu import GpuBackend
from wmrt.runtime.bundle import Bundle

PROVIDER = "CUDAExecutionProvider"
FAILURES = (RuntimeError, EPFail, Fail, RuntimeException)


def explain_load_failure() -> str:
    """Return the dynamic loader's reason, which names a missing library. ONNX Runtime only logs it."""
    for path in Path(ort.__file__).parent.glob("capi/*onnxruntime_providers_cuda.*"):
        try:
            ctypes.CDLL(str(path))
        except OSError as error:
            return f"{first_line(error)}. To install its libraries: pip install 'onnxruntime-gpu[cuda,cudnn]'"
    return "It needs cuDNN, and the libraries of its own version of CUDA."


class OnnxCudaBackend(GpuBackend):
    def __init__(self, bundle: Bundle, precision: Precision, threads: int) -> None:
        super().__init__(bundle, precision, threads)
        with redirect_stdout(io.StringIO()):  # it prints its complaints, and stdout is for results
            ort.preload_dlls()  # the CUDA libraries that pip installed
        self.held = self.hold(self, sessions={})
        self.run_options = ort.RunOptions()
        self.run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def session(self, network: Network) -> ort.InferenceSession:
        if network not in self.held.sessions:
            model = onnx_model(network, self.spec, gpu_ops(self.bundle.weights, self.precision))
            options = ort.SessionOptions()
            options.log_severity_level = 3
            options.enable_mem_pattern = False  # it allocates on the second run, which is the recorded one
            provider = (PROVIDER, {"user_compute_stream": str(self.driver.stream), "use_tf32": "0"})
            try:
                session = ort.InferenceSession(
                    model.SerializeToString(), options, [provider], enable_fallback=False
                )
            except FAILURES as error:
                raise Error(f"ONNX Runtime's CUDA provider does not start: {first_line(error)}") from error
            if PROVIDER not in session.get_providers():  # it falls back to the CPU without raising
                raise Error(f"ONNX Runtime's CUDA provider does not start. {explain_load_failure()}")
            self.held.sessions[network] = session
        return self.held.sessions[network]

    def bind(self, network: Network, inputs: Sequence[GpuBuffer], output: GpuBuffer) -> Work:
        def work() -> None:
            try:
                held.session.run_with_iobinding(held.binding, self.run_options)
            except FAILURES as error:
                raise Error(f"ONNX Runtime could not run the {network.kind}: {first_line(error)}") from error

        session = self.session(network)
        held = self.hold(work, buffers=(*inputs, output), session=session, binding=session.io_binding())
        for name, buffer in zip(network.inputs(self.spec), inputs, strict=True):
            held.binding.bind_input(name, "cuda", 0, buffer.dtype.type, buffer.shape, buffer.pointer)
        shape = (len(inputs[0]), *network.output(self.spec))
        held.binding.bind_output(OUTPUT, "cuda", 0, np.float32, shape, output.pointer)
        return work
