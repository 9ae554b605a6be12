"""`Ops` that write an int8 graph for ONNX Runtime's CPU provider."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, numpy_helper

from wmrt.network.cpu_ops import CpuOps
from wmrt.network.onnx_ops import FLOAT, INT64, Value

LEAST_QUANTISED = 2**16  # weights; a smaller product gains nothing
LEAST_GELU = -0.17


class Quantised(NamedTuple):
    """Rows as `(levels − zero) * step`."""

    levels: Value
    step: Value
    zero: Value


class Int8Ops(CpuOps):
    """Large products in 8 bits, for the rollout. Each weight column and each input row has its own scale.

    A row's scale comes from that row as it is computed, so nothing is calibrated and nothing is clipped.
    Weights are rounded to ±`weight_levels`.
    """

    def __init__(self, weights: Mapping[str, np.ndarray], weight_levels: int) -> None:
        super().__init__(weights)
        self.weight_levels = weight_levels
        self.activated: set[str] = set()
        self.quantised: dict[str, Quantised] = {}

    def gelu(self, x: Value) -> Value:
        result = super().gelu(x)
        self.activated.add(result.name)
        return result

    def _quantise(self, x: Value) -> Quantised:
        if x.name in self.activated:  # most of its range is above zero
            zero, sizes, least = 32, x, -LEAST_GELU / 32
        else:
            zero, sizes, least = 128, self.node("Abs", x), 1e-20
        largest = self.node("ReduceMax", sizes, self.constant([-1]), keepdims=0, width=1)
        step = largest * self.constant(1 / (255 - zero), np.float32)
        step = self.node("Max", step, self.constant(least, np.float32))
        fill = numpy_helper.from_array(np.array([zero], np.uint8))
        zeros = self.node("ConstantOfShape", self.node("Shape", step, dtype=INT64), value=fill)
        levels = self.node("QuantizeLinear", x, step, zeros, dtype=TensorProto.UINT8, axis=0)
        return Quantised(levels, self.reshape(step, -1, 1), self.constant(zero, np.uint8))

    def linear(self, x: Value, weight: Value, bias: Value | None = None) -> Value:
        if self.arrays[weight.name].size < LEAST_QUANTISED:
            return super().linear(x, weight, bias)
        if x.name not in self.quantised:
            self.quantised[x.name] = self._quantise(x)
        rows = self.quantised[x.name]
        steps = self.derive(weight, "steps", lambda each: abs(each).max(0) / self.weight_levels + 1e-30)
        levels = self.derive(
            weight, "int8", lambda each: np.rint(each / self.arrays[steps.name]).astype(np.int8)
        )
        inputs = (rows.levels, levels, rows.step, steps, rows.zero)
        product = self.node(
            "MatMulIntegerToFloat", *inputs, dtype=FLOAT, width=weight.width, domain="com.microsoft"
        )
        return product if bias is None else product + bias
