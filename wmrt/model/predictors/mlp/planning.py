"""The MLP predictor's rollout."""

from wmrt.network.ops import Array, Ops, Weights, dense, feed_forward, scope
from wmrt.spec import NORM_EPS, Architecture


class Rollout:
    branches = ()  # it has too little arithmetic to be worth compiling

    def __init__(self, ops: Ops, weights: Weights, arch: Architecture) -> None:
        self.ops, self.arch, self.own = ops, arch, scope(weights, "predictor")

    def __call__(self, observed: Array, blocks: Array, history: int, horizon: int) -> Array:
        """The path, (R, horizon, latent_dim), as for the transformer."""
        ops, own = self.ops, self.own
        latents = [ops.take(observed, index) for index in range(history)]
        actions = ops.ahead(
            lambda block: ops.silu(dense(ops, block, own, "action.up")),
            [ops.take(blocks, index) for index in range(history - 1 + horizon)],
        )
        for now in range(history - 1, history - 1 + horizon):
            x = dense(ops, latents[now], own, "latent.0") + dense(ops, actions[now], own, "action.0")
            for lag in range(1, min(self.arch.window, now + 1)):
                x = x + dense(ops, latents[now - lag] - latents[now], own, f"latent.{lag}")
                x = x + dense(ops, actions[now - lag], own, f"action.{lag}")
            for index in range(1, self.arch.depth):
                x = dense(ops, ops.gelu(x), own, str(index))
            latents.append(latents[now] + feed_forward(ops, ops.gelu(x), scope(own, "head"), NORM_EPS))
        return ops.stack(latents[history:])
