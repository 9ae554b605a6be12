"""`Ops` that write an ONNX graph."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from operator import add
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

FLOAT, HALF, INT64 = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT64
# With more inputs, or unequal ones, ONNX Runtime's CUDA Concat stages their addresses in host memory. A
# recorded graph would read that memory after it is freed.
MOST_JOINED = 32


@dataclass(frozen=True)
class Value:
    """A tensor of the graph. `width` is the size of its last axis."""

    ops: "OnnxOps"
    name: str
    dtype: int
    width: int

    def _with(self, kind: str, other: "Value") -> "Value":
        pair = (
            [self, other] if self.dtype == other.dtype else [self.ops.to_fp32(self), self.ops.to_fp32(other)]
        )
        return self.ops.node(kind, *pair, width=max(self.width, other.width))

    def __add__(self, other: "Value") -> "Value":
        return self._with("Add", other)

    def __sub__(self, other: "Value") -> "Value":
        return self._with("Sub", other)

    def __mul__(self, other: "Value") -> "Value":
        return self._with("Mul", other)

    def __truediv__(self, other: "Value") -> "Value":
        return self._with("Div", other)

    def __neg__(self) -> "Value":
        return self.ops.node("Neg", self)


class OnnxOps:
    """Standard operators of opset 20. Matrix products run in `dtype`; `batching` joins a window's tokens."""

    def __init__(
        self, weights: Mapping[str, np.ndarray], dtype: type = np.float32, batching: bool = False
    ) -> None:
        self.dtype, self.batching = dtype, batching
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, TensorProto] = {}
        self.arrays = dict(weights)  # everything too large to be written into the graph, by name
        self.weights = {name: self.value(name, FLOAT, array.shape[-1]) for name, array in weights.items()}

    def value(self, name: str, dtype: int, width: int) -> Value:
        """It refers back weakly, or a cycle would keep the weights in memory after their planner had gone."""
        return Value(weakref.proxy(self), name, dtype, width)

    def node(
        self, kind: str, *inputs: Value, dtype: int | None = None, width: int | None = None, **attributes: Any
    ) -> Value:
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, [each.name for each in inputs], [name], name, **attributes))
        return self.value(name, dtype or inputs[0].dtype, width or inputs[0].width)

    def constant(self, values: Any, dtype: type = np.int64) -> Value:
        array: np.ndarray = np.asarray(values, dtype)
        name = f"{array.dtype}{array.tolist()}" if array.size < 9 else f"{array.size}×{array.flat[0]}"
        if name not in self.constants:
            self.constants[name] = numpy_helper.from_array(array, name)
        return self.value(name, self.constants[name].data_type, array.size)

    def derive(self, weight: Value, form: str, make: Callable[[np.ndarray], np.ndarray]) -> Value:
        """Another form of a weight, made once."""
        name = f"{weight.name}:{form}"
        if name not in self.arrays:
            self.arrays[name] = make(self.arrays[weight.name])
        return self.value(name, helper.np_dtype_to_tensor_dtype(self.arrays[name].dtype), weight.width)

    def cast(self, x: Value, dtype: int) -> Value:
        return x if x.dtype == dtype else self.node("Cast", x, dtype=dtype, to=dtype)

    def _working(self, weight: Value) -> Value:
        if self.dtype is np.float32:
            return weight
        return self.derive(weight, "half", lambda array: array.astype(self.dtype))

    def linear(self, x: Value, weight: Value, bias: Value | None = None) -> Value:
        weight = self._working(weight)
        product = self.node("MatMul", self.cast(x, weight.dtype), weight, width=weight.width)
        return product if bias is None else product + self._working(bias)

    def norm(self, x: Value, eps: float, scale: Value | None = None, shift: Value | None = None) -> Value:
        ones, zeros = (self.constant(np.full(x.width, fill), np.float32) for fill in (1, 0))
        normed = self.node("LayerNormalization", self.to_fp32(x), ones, zeros, epsilon=eps)
        return normed if scale is None or shift is None else normed * scale + shift

    def attention(self, q: Value, k: Value, v: Value) -> Value:
        scores = self.node("MatMul", q, self.node("Transpose", k, perm=(0, 1, 3, 2)))
        return self.node("MatMul", self.softmax(scores), v, width=v.width)

    def convolve(self, x: Value, weight: Value, bias: Value, stride: int, padding: int) -> Value:
        return self.node("Conv", x, weight, bias, strides=[stride] * 2, pads=[padding] * 4)

    def softmax(self, x: Value) -> Value:
        return self.node("Softmax", x)

    def batched(self, function: Callable[[Value], Value], xs: Sequence[Value]) -> list[Value]:
        if not self.batching or len(xs) < 2:
            return [function(x) for x in xs]
        if len(xs) > MOST_JOINED:
            return self.batched(function, xs[:MOST_JOINED]) + self.batched(function, xs[MOST_JOINED:])
        stacked = self.node("Concat", *(self.node("Unsqueeze", x, self.constant([0])) for x in xs), axis=0)
        result = function(stacked)
        return [self.node("Gather", result, self.constant(index), axis=0) for index in range(len(xs))]

    def ahead(self, function: Callable[[Value], Value], xs: Sequence[Value]) -> list[Value]:
        return self.batched(function, xs) if self.batching else [function(x) for x in xs]

    def to_fp32(self, x: Value) -> Value:
        return self.cast(x, FLOAT)

    def gelu(self, x: Value) -> Value:
        return self.node("Gelu", x)

    def silu(self, x: Value) -> Value:
        return x * self.sigmoid(x)

    def sigmoid(self, x: Value) -> Value:
        return self.node("Sigmoid", x)

    def exp(self, x: Value) -> Value:
        return self.node("Exp", x)

    def max_or_zero(self, xs: Sequence[Value]) -> Value:
        return self.node("Relu", self.node("Max", *xs))

    def sum(self, x: Value) -> Value:
        return self.node("ReduceSum", x, self.constant([-1]), width=1)

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.node("Reshape", x, self.constant(shape), width=shape[-1])

    def transpose(self, x: Value, *axes: int) -> Value:
        """If the last axis moves, the width is wrong until the next reshape."""
        return self.node("Transpose", x, perm=axes)

    def take(self, x: Value, index: int) -> Value:
        return self.node("Gather", x, self.constant(index), axis=1)

    def split(self, x: Value, parts: int, axis: int = -1) -> Sequence[Value]:
        name = f"Split_{len(self.nodes)}"
        outputs = [f"{name}.{index}" for index in range(parts)]
        self.nodes.append(helper.make_node("Split", [x.name], outputs, name, axis=axis, num_outputs=parts))
        return [self.value(output, x.dtype, x.width // parts if axis else x.width) for output in outputs]

    def width(self, x: Value) -> int:
        return x.width

    def join(self, xs: Sequence[Value]) -> Value:
        """As a sum of padded parts, since a Concat of unequal ones cannot be recorded."""
        ends = list(accumulate(x.width for x in xs))
        pads = (self.constant([0, end - x.width, 0, ends[-1] - end]) for x, end in zip(xs, ends, strict=True))
        padded = (self.node("Pad", x, pad, width=ends[-1]) for x, pad in zip(xs, pads, strict=True))
        return reduce(add, padded) if xs[1:] else xs[0]

    def stack(self, xs: Sequence[Value]) -> Value:
        if len(xs) <= MOST_JOINED:
            return self.node("Concat", *(self.node("Unsqueeze", x, self.constant([1])) for x in xs), axis=1)
        starts = range(0, len(xs), MOST_JOINED)
        groups = ((at, xs[at : at + MOST_JOINED]) for at in starts)
        return reduce(add, (self.pad(self.stack(part), at, len(xs) - at - len(part)) for at, part in groups))

    def pad(self, x: Value, before: int, after: int) -> Value:
        return self.node("Pad", x, self.constant([0, before, 0, 0, after, 0]))
