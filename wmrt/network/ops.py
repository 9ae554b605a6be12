"""The operations that the planning networks are written in."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol

Precision = Literal["fp32", "fp16", "int8"]

# A torch tensor or an ONNX value. Both have + − * and /, and mixing fp16 with fp32 gives fp32.
Array = Any
Weights = Mapping[str, Array]


class Ops(Protocol):
    def linear(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        """`x @ weight + bias`, in the working precision."""

    def norm(self, x: Array, eps: float, scale: Array | None = None, shift: Array | None = None) -> Array:
        """LayerNorm over the last axis, in fp32. `scale` and `shift` may differ from row to row."""

    def attention(self, q: Array, k: Array, v: Array) -> Array:
        """Unscaled softmax attention over (batch, heads, tokens, head_dim)."""

    def convolve(self, x: Array, weight: Array, bias: Array, stride: int, padding: int) -> Array:
        """A convolution of (B, channels, side, side), in fp32."""

    def softmax(self, x: Array) -> Array:
        """Over the last axis."""

    def batched(self, function: Callable[[Array], Array], xs: Sequence[Array]) -> list[Array]:
        """`function` of each of `xs`, tokens of one step, which may be joined into one call."""

    def ahead(self, function: Callable[[Array], Array], xs: Sequence[Array]) -> list[Array]:
        """Likewise for one value of each step. Only a GPU joins these: a CPU's graph may stop early."""

    def to_fp32(self, x: Array) -> Array:
        """`x` as fp32."""

    def gelu(self, x: Array) -> Array: ...

    def silu(self, x: Array) -> Array: ...

    def sigmoid(self, x: Array) -> Array: ...

    def exp(self, x: Array) -> Array: ...

    def max_or_zero(self, xs: Sequence[Array]) -> Array:
        """The elementwise largest of `xs` and zero."""

    def sum(self, x: Array) -> Array:
        """The sum over the last axis, which stays."""

    def reshape(self, x: Array, *shape: int) -> Array: ...

    def transpose(self, x: Array, *axes: int) -> Array: ...

    def take(self, x: Array, index: int) -> Array:
        """`x[:, index]`."""

    def split(self, x: Array, parts: int) -> Sequence[Array]:
        """Equal parts of the last axis."""

    def width(self, x: Array) -> int:
        """The size of the last axis."""

    def join(self, xs: Sequence[Array]) -> Array:
        """fp32 `xs`, each (B, width), side by side."""

    def stack(self, xs: Sequence[Array]) -> Array:
        """`xs`, each (B, width), as (B, len(xs), width)."""

    def pad(self, x: Array, before: int, after: int) -> Array:
        """Zeros around axis 1 of three. A negative count crops."""


def scope(weights: Weights, prefix: str) -> dict[str, Array]:
    """The weights under `prefix`, by the rest of their names."""
    start = len(prefix) + 1
    return {name[start:]: weight for name, weight in weights.items() if name.startswith(prefix + ".")}


def dense(ops: Ops, x: Array, weights: Weights, name: str) -> Array:
    return ops.linear(x, weights[name], weights.get(f"{name}.bias"))


def feed_forward(ops: Ops, x: Array, weights: Weights, eps: float | None = None) -> Array:
    """Up, GELU, down. A projector with a LayerNorm has it, with `eps`, before the GELU."""
    hidden = dense(ops, x, weights, "up")
    if eps is not None and "scale" in weights:
        hidden = ops.norm(hidden, eps, weights["scale"], weights["shift"])
    return dense(ops, ops.gelu(hidden), weights, "down")
