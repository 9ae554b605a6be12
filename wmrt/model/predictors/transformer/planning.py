"""The fast rollout: the predictor's function, with no arithmetic done twice.

- Modulation depends on the action alone, so it is computed once an action.
- While the window grows, earlier tokens keep their positions, and so their keys and values.
- In the last layer, only the newest token goes on.
- Softmax ignores a shift and its weights sum to 1, so keys and values are taken relative to the first
  token. That token then needs one small product, `base`, in place of four large ones.
"""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from operator import add
from typing import NamedTuple

from wmrt.network.ops import Array, Ops, Weights, dense, feed_forward, scope
from wmrt.spec import MODULATION_EPS, NORM_EPS, Architecture


class Step(NamedTuple):
    """One prediction. Its window is tokens `start` to `end` − 1, and those from `fresh` on are computed."""

    start: int
    fresh: int
    end: int


def steps(window: int, history: int, horizon: int) -> Iterator[Step]:
    for end in range(history, history + horizon):
        start = max(0, end - window)
        yield Step(start, start if start or end == history else end - 1, end)


class Memory(NamedTuple):
    """What one layer's attention keeps of the tokens so far."""

    origin: Array  # the first token's input
    base: Array  # the attention output of a token that looks only at the first
    keys: tuple[Array, ...]
    values: tuple[Array, ...]


Modulation = Sequence[Array]  # one branch's shift, scale and gate, for one token


class Rollout:
    branches = ("attend", "mlp")  # the methods that are worth compiling, each of (layer, tokens, ...)

    def __init__(self, ops: Ops, weights: Weights, arch: Architecture) -> None:
        self.ops, self.arch = ops, arch
        self.own = scope(weights, "predictor")
        self.layers = [scope(self.own, str(index)) for index in range(arch.depth)]
        self.head = scope(self.own, "head")

    def __call__(self, observed: Array, blocks: Array, history: int, horizon: int) -> Array:
        """The path: the predicted latents, (R, horizon, latent_dim).

        `observed` is (R, history, latent_dim). `blocks` is (R, history − 1 + horizon, block_dim).
        """
        ops = self.ops
        latents = [ops.take(observed, index) for index in range(history)]
        conditions = ops.ahead(self.condition, [ops.take(blocks, i) for i in range(history - 1 + horizon)])
        modulations = [
            [
                ops.split(each, 6)
                for each in ops.ahead(partial(dense, ops, weights=layer, name="modulation"), conditions)
            ]
            for layer in self.layers
        ]
        memories: list[Memory | None] = []
        for start, fresh, end in steps(self.arch.window, history, horizon):
            if fresh == start:
                memories = [None] * len(self.layers)
            xs = [self.embed(latents[index], index - start) for index in range(fresh, end)]
            for index, layer in enumerate(self.layers):
                parts = modulations[index][fresh:end]
                queries = 1 if index == len(self.layers) - 1 else len(xs)
                xs, memories[index] = self.attend(
                    layer, xs, [each[:3] for each in parts], memories[index], queries
                )
                xs = self.mlp(layer, xs, [each[3:] for each in parts[-queries:]])
            latents.append(ops.to_fp32(feed_forward(ops, ops.norm(xs[-1], NORM_EPS), self.head, NORM_EPS)))
        return ops.stack(latents[history:])

    def condition(self, blocks: Array) -> Array:
        for name in ("action.up", "action.down"):
            blocks = self.ops.silu(dense(self.ops, blocks, self.own, name))
        return blocks

    def embed(self, latent: Array, position: int) -> Array:
        if "embed" in self.own:
            latent = dense(self.ops, latent, self.own, "embed")
        return latent + self.own[f"position.{position}"]

    def modulate(self, xs: list[Array], modulations: list[Modulation]) -> list[Array]:
        return [
            self.ops.norm(self.ops.norm(x, MODULATION_EPS, scale, shift), NORM_EPS)
            for x, (shift, scale, _) in zip(xs, modulations, strict=True)
        ]

    def merge(self, xs: list[Array], modulations: list[Modulation], branches: list[Array]) -> list[Array]:
        return [
            x + self.ops.to_fp32(gate) * branch
            for x, (_, _, gate), branch in zip(xs, modulations, branches, strict=True)
        ]

    def mlp(self, layer: Weights, xs: list[Array], modulations: list[Modulation]) -> list[Array]:
        inputs = self.modulate(xs, modulations)
        branches = self.ops.batched(lambda x: feed_forward(self.ops, x, layer), inputs)
        return self.merge(xs, modulations, branches)

    def attend(
        self,
        layer: Weights,
        xs: list[Array],
        modulations: list[Modulation],
        memory: Memory | None,
        queries: int,
    ) -> tuple[list[Array], Memory]:
        """Add the tokens `xs` to `memory`, and return the last `queries` of them after attention."""
        ops, heads, head_dim = self.ops, self.arch.heads, self.arch.head_dim

        def project(name: str, tokens: list[Array]) -> list[Array]:
            projected = ops.batched(lambda x: dense(ops, x, layer, name), tokens)
            return [ops.reshape(each, -1, heads, head_dim) for each in projected]

        inputs = self.modulate(xs, modulations)
        if memory is None:
            memory = Memory(inputs[0], dense(ops, inputs[0], layer, "base"), (), ())
            inputs = inputs[1:]
        offsets = [each - memory.origin for each in inputs]
        keys, values = (*memory.keys, *project("k", offsets)), (*memory.values, *project("v", offsets))
        asking = project("q", inputs[-queries:])
        mixed = [
            ops.reshape(self.mix(q, keys[:count], values[:count]), -1, heads * head_dim)
            for count, q in enumerate(asking, len(keys) - len(asking) + 1)
        ]
        added = [memory.base + each for each in ops.batched(lambda x: dense(ops, x, layer, "out"), mixed)]
        branches = [memory.base, *added][-queries:]  # the first token has the base alone
        merged = self.merge(xs[-queries:], modulations[-queries:], branches)
        return merged, Memory(memory.origin, memory.base, keys, values)

    def mix(self, q: Array, keys: Sequence[Array], values: Sequence[Array]) -> Array:
        """Attention over `keys` and the first token, whose relative score and value are zero."""
        ops = self.ops
        scores = [ops.sum(ops.to_fp32(q) * key) for key in keys]
        if len(scores) == 1:
            return ops.sigmoid(scores[0]) * values[0]
        top = ops.max_or_zero(scores)
        odds = [ops.exp(score - top) for score in scores]
        whole = reduce(add, odds, ops.exp(-top))
        return reduce(add, [each / whole * value for each, value in zip(odds, values, strict=True)])
