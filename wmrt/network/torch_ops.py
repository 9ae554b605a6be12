"""`Ops` in PyTorch. Only the torch backends and Adam import this."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


class TorchOps:
    def __init__(self, batching: bool) -> None:
        self.batching = batching

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return F.linear(x.to(weight.dtype), weight.T, bias)

    def norm(self, x: Tensor, eps: float, scale: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
        normed = F.layer_norm(x.float(), x.shape[-1:], eps=eps)
        return normed if scale is None or shift is None else normed * scale + shift

    def attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, scale=1.0)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor, stride: int, padding: int) -> Tensor:
        """As a matrix product, since torch lets cuDNN round to TF32 by default."""
        size = weight.shape[-1]
        cells = weight.flatten(1) @ F.unfold(x, size, stride=stride, padding=padding) + bias[:, None]
        return cells.unflatten(-1, ((x.shape[-1] + 2 * padding - size) // stride + 1, -1))

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def batched(self, function: Callable[[Tensor], Tensor], xs: Sequence[Tensor]) -> list[Tensor]:
        if self.batching and len(xs) > 1:
            return list(function(torch.stack(list(xs))).unbind())
        return [function(x) for x in xs]

    ahead = batched

    def to_fp32(self, x: Tensor) -> Tensor:
        return x.float()

    def gelu(self, x: Tensor) -> Tensor:
        return F.gelu(x)

    def silu(self, x: Tensor) -> Tensor:
        return F.silu(x)

    def sigmoid(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def exp(self, x: Tensor) -> Tensor:
        return x.exp()

    def max_or_zero(self, xs: Sequence[Tensor]) -> Tensor:
        return reduce(torch.maximum, xs).relu()

    def sum(self, x: Tensor) -> Tensor:
        return x.sum(-1, keepdim=True)

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        return x.reshape(shape)

    def transpose(self, x: Tensor, *axes: int) -> Tensor:
        return x.permute(axes)

    def take(self, x: Tensor, index: int) -> Tensor:
        return x[:, index]

    def split(self, x: Tensor, parts: int) -> Sequence[Tensor]:
        return x.chunk(parts, -1)

    def width(self, x: Tensor) -> int:
        return x.shape[-1]

    def join(self, xs: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(xs), -1)

    def stack(self, xs: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(xs), 1)

    def pad(self, x: Tensor, before: int, after: int) -> Tensor:
        return F.pad(x, (0, 0, before, after))


def torch_weights(weights: Mapping[str, np.ndarray], device: str, dtype: torch.dtype) -> dict[str, Tensor]:
    """Folded weights on `device`. Those of matrix products take `dtype`, and the rest stay fp32."""
    return {
        name: torch.tensor(array, device=device).to(
            dtype if weights[name.removesuffix(".bias")].ndim == 2 else torch.float32
        )
        for name, array in weights.items()
    }
