"""Small smooth maps that are fitted in closed form and run in NumPy, beside the networks."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

FEATURES = 128
RIDGE = 1e-4


class Regression(NamedTuple):
    """Ridge regression on the inputs, which are about unit normal, and on fixed random features of them."""

    mixing: np.ndarray  # (inputs + 1, features)
    weights: np.ndarray  # (inputs + 1 + features, outputs)

    def features(self, x: np.ndarray) -> np.ndarray:
        x = np.concatenate([x, np.ones_like(x[..., :1])], -1)
        return np.concatenate([x, np.tanh(np.einsum("...i,ij->...j", x, self.mixing))], -1)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.einsum("...i,ij->...j", self.features(x), self.weights)  # the same in any batch

    @classmethod
    def fit(cls, x: np.ndarray, y: np.ndarray) -> Self:
        rows, width = x.shape
        mixing = np.random.default_rng(0).standard_normal((width + 1, min(FEATURES, rows // 8 + 1)))
        mixing[:-1] /= width**0.5
        weights = ridge(cls(mixing, mixing).features(x), y)
        return cls(mixing.astype(np.float32), weights.astype(np.float32))

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray], name: str) -> Self:
        return cls(arrays[f"{name}.mixing"], arrays[f"{name}.weights"])

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        return {f"{name}.{key}": each for key, each in self._asdict().items()}


def ridge(x: np.ndarray, y: np.ndarray, strength: float = RIDGE) -> np.ndarray:
    """The weights that take rows of `x` to those of `y`."""
    x = x.astype(float)
    return np.linalg.solve(x.T @ x + strength * len(x) * np.eye(x.shape[1]), x.T @ y)
