"""The planning heads over `Ops`."""

from wmrt.network.ops import Array, Ops, Weights, dense, feed_forward, scope
from wmrt.spec import ProposalSize, Spec, ValueSize


def _plan(
    ops: Ops, own: Weights, size: ProposalSize, block_dim: int, now: Array, goal: Array, reach: int
) -> Array:
    x = dense(ops, now, own, "now") + own[f"horizon.{min(reach, size.horizon)}"]
    x = ops.gelu(x + dense(ops, goal, own, "goal"))
    for index in range(1, size.depth):
        x = ops.gelu(dense(ops, x, own, str(index)))
    return ops.reshape(ops.to_fp32(dense(ops, x, own, "out")), -1, size.horizon, block_dim)


def propose(ops: Ops, weights: Weights, spec: Spec, latents: Array, history: int, horizon: int) -> Array:
    """Observed latents and the goal's, (B, history + 1, latent_dim), to actions, (B, horizon, block_dim).

    A horizon beyond the head's own ends in mean actions.
    """
    assert spec.proposal is not None
    ends = ops.take(latents, history - 1), ops.take(latents, history)
    near = _plan(ops, scope(weights, "proposal"), spec.proposal, spec.block_dim, *ends, horizon)
    near = ops.pad(near, 0, horizon - spec.proposal.horizon)
    if spec.value is None:
        return near
    size = spec.value.proposal
    far = _plan(ops, scope(weights, "value.proposal"), size, spec.block_dim, *ends, size.horizon)
    share = ops.sigmoid(dense(ops, value_of(ops, weights, spec.value, *ends), weights, "value.far"))
    return near + ops.reshape(ops.to_fp32(share), -1, 1, 1) * (ops.pad(far, 0, horizon - size.horizon) - near)


def read_out(ops: Ops, weights: Weights, latents: Array) -> Array:
    """Latents, (B, latent_dim), to normalised states."""
    own = scope(weights, "readout")
    return ops.to_fp32(feed_forward(ops, ops.gelu(dense(ops, latents, own, "first")), own))


def value_of(ops: Ops, weights: Weights, size: ValueSize, latents: Array, goals: Array) -> Array:
    """Latents and their goals, both (B, latent_dim), to the blocks between them, (B, 1)."""
    own = scope(weights, "value")
    x = ops.silu(dense(ops, latents, own, "now") + dense(ops, goals, own, "goal"))
    for index in range(1, size.depth):
        x = ops.silu(dense(ops, x, own, str(index)))
    return ops.to_fp32(dense(ops, x, own, "out"))
