"""The planning networks as functions with a signature, and as ONNX models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from wmrt.model.encoders.planning import encode
from wmrt.model.heads.planning import propose, read_out, value_of
from wmrt.model.kinds import predictor_of
from wmrt.network.onnx_ops import OnnxOps, Value
from wmrt.network.ops import Array, Ops, Weights
from wmrt.spec import Spec

OPSET = 20
REVISION = 2  # of the graphs' inputs and outputs. Engines of another revision are built again
OUTPUT = "output"


Signature = dict[str, tuple[tuple[int, ...], type]]  # the shape of a row, and the type, of each input


@dataclass(frozen=True)
class Network:
    """A planning network. A rollout or a proposal is for `history` observations and `horizon` blocks.

    Every input and the output have a first axis of any length, and its rows do not affect each other.
    """

    kind: Literal["encoder", "rollout", "proposal", "readout", "value"]
    history: int = 0
    horizon: int = 0

    def __str__(self) -> str:
        return f"{self.kind}-{self.history}-{self.horizon}" if self.horizon else self.kind

    def inputs(self, spec: Spec) -> Signature:
        latent_dim = spec.architecture.latent_dim
        if self.kind == "encoder":
            inputs: Signature = {"frames": (spec.frame_shape, np.uint8)} if spec.cameras else {}
            inputs |= {"vectors": ((spec.vector_dim,), np.float32)} if spec.vectors else {}
            return inputs | ({"sensed": ((1,), np.float32)} if spec.cameras and spec.vectors else {})
        if self.kind == "readout":
            return {"latents": ((latent_dim,), np.float32)}
        if self.kind == "value":
            return dict.fromkeys(("latents", "goals"), ((latent_dim,), np.float32))
        if self.kind == "proposal":
            return {"latents": ((self.history + 1, latent_dim), np.float32)}
        return {
            "latents": ((self.history, latent_dim), np.float32),
            "actions": ((self.history - 1 + self.horizon, spec.block_dim), np.float32),
        }

    def output(self, spec: Spec) -> tuple[int, ...]:
        if self.kind == "readout":
            assert spec.readout is not None
            return (spec.readout.dim,)
        if self.kind == "value":
            return (1,)
        width = spec.block_dim if self.kind == "proposal" else spec.architecture.latent_dim
        return (self.horizon, width) if self.horizon else (width,)

    def apply(self, ops: Ops, weights: Weights, spec: Spec, *inputs: Array) -> Array:
        if self.kind == "encoder":
            return encode(ops, weights, spec, **dict(zip(self.inputs(spec), inputs, strict=True)))
        if self.kind == "readout":
            return read_out(ops, weights, *inputs)
        if self.kind == "value":
            assert spec.value is not None
            return value_of(ops, weights, spec.value, *inputs)
        if self.kind == "rollout":
            rollout = predictor_of(spec.architecture, "planning").Rollout(ops, weights, spec.architecture)
            return rollout(*inputs, self.history, self.horizon)
        return propose(ops, weights, spec, inputs[0], self.history, self.horizon)


ENCODER, READOUT, VALUE = Network("encoder"), Network("readout"), Network("value")

Store = Callable[[str, np.ndarray], TensorProto]


def inline(name: str, array: np.ndarray) -> TensorProto:
    return numpy_helper.from_array(array, name)


def external(name: str, array: np.ndarray, location: str = "memory", offset: int = 0) -> TensorProto:
    """A weight whose bytes are kept outside the graph."""
    tensor = TensorProto(name=name, dims=array.shape, data_type=helper.np_dtype_to_tensor_dtype(array.dtype))
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", array.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def onnx_model(network: Network, spec: Spec, ops: OnnxOps, store: Store = inline) -> ModelProto:
    """Write `network` with fresh `ops`. `store` decides where the weights that it uses are kept."""
    signature = network.inputs(spec)
    result = network.apply(ops, ops.weights, spec, *declare_inputs(ops, signature))
    return build_model(ops, str(network), signature, {OUTPUT: (result, network.output(spec))}, store)


def _get_tensor_type(dtype: type) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def declare_inputs(ops: OnnxOps, signature: Signature) -> list[Value]:
    return [ops.value(name, _get_tensor_type(dtype), shape[-1]) for name, (shape, dtype) in signature.items()]


def build_model(
    ops: OnnxOps,
    graph_name: str,
    signature: Signature,
    outputs: Mapping[str, tuple[Value, tuple[int, ...]]],
    store: Store,
) -> ModelProto:
    """Make a model of the nodes in `ops`. `outputs` has each output's value, and the shape of its rows."""
    for name, (value, _) in outputs.items():
        ops.nodes.append(helper.make_node("Identity", [value.name], [name], name))
    used = {name for node in ops.nodes for name in node.input}
    graph = helper.make_graph(
        ops.nodes,
        graph_name,
        [
            helper.make_tensor_value_info(name, _get_tensor_type(dtype), ("rows", *shape))
            for name, (shape, dtype) in signature.items()
        ],
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ("rows", *shape))
            for name, (_, shape) in outputs.items()
        ],
        [
            *ops.constants.values(),
            *(store(name, array) for name, array in ops.arrays.items() if name in used),
        ],
    )
    domains = {"", *(node.domain for node in ops.nodes)}
    opsets = [helper.make_opsetid(domain, 1 if domain else OPSET) for domain in sorted(domains)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9, producer_name="wmrt")


def gpu_ops(weights: Mapping[str, np.ndarray], precision: str) -> OnnxOps:
    """The operations of the graphs that TensorRT and ONNX Runtime's CUDA provider are given."""
    return OnnxOps(weights, np.float16 if precision == "fp16" else np.float32, batching=True)
