"""`Ops` that write a graph for ONNX Runtime's CPU provider."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from wmrt.network.onnx_ops import OnnxOps, Value


class CpuOps(OnnxOps):
    """A step's tokens are the rows of one product, since a weight is packed anew for each node."""

    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__(weights)
        self.joined: dict[tuple[str, ...], Value] = {}

    def batched(self, function: Callable[[Value], Value], xs: Sequence[Value]) -> list[Value]:
        if len(xs) < 2:
            return [function(x) for x in xs]
        if (names := tuple(x.name for x in xs)) not in self.joined:
            self.joined[names] = self.node("Concat", *xs, axis=0)
        return list(self.split(function(self.joined[names]), len(xs), axis=0))

    def gelu(self, x: Value) -> Value:
        """With the bias that has just been added, as one pass over the widest activation."""
        last = self.nodes[-1]
        if last.name == x.name and last.op_type == "Add" and last.input[1] in self.arrays:
            product, bias = (replace(x, name=name) for name in self.nodes.pop().input)
            return self.node("BiasGelu", product, bias, domain="com.microsoft")
        return super().gelu(x)
