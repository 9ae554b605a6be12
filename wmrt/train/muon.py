"""Muon (Jordan et al., 2024), for the encoder's small matrices and convolutions.

torch's own takes no convolutions, and reads its rate on the host, so a CUDA graph cannot record it.
"""

from collections.abc import Callable, Iterable
from typing import overload

import torch
from torch import Tensor

MOMENTUM = 0.9
_QUINTIC = (3.4445, -4.775, 2.0315)  # five rounds of it take every singular value to about 1


def orthogonalised(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = _QUINTIC
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(torch.optim.Optimizer):
    """Steps are scaled to be about as large as AdamW's at the same rate."""

    def __init__(self, parameters: Iterable[Tensor], lr: Tensor | float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        loss = closure() if closure else None
        self._update_weights()
        return loss

    @torch.no_grad()
    def _update_weights(self) -> None:
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight not in self.state:
                self.state[weight] = {"momentum": torch.zeros_like(weight)}
            momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
            step = orthogonalised(weight.grad.lerp(momentum, MOMENTUM).flatten(1))
            step = step.reshape(weight.shape) * (0.2 * max(step.shape) ** 0.5)
            weight.sub_(group["lr"] * step.add_(weight, alpha=group["weight_decay"]))
