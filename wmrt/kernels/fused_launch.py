"""Launching the Triton kernels of fused.py: what they can run, and how the work is divided."""

from collections.abc import Callable, Mapping
from math import ceil, gcd
from typing import NamedTuple

from torch import Tensor
from triton.runtime.errors import OutOfResources

from wmrt.errors import Error
from wmrt.kernels import fused
from wmrt.spec import Architecture

MAX_WIDTH = 256  # a tile's sums stay in registers
MAX_WINDOW = 5  # and each key's tile in shared memory


class Tiling(NamedTuple):
    rows: int
    warps: int
    stages: int
    units: int = 64  # hidden units at a time

    def smaller(self) -> "Tiling | None":
        """The next tiling to try where this one needs more shared memory than the card has."""
        if self.stages > 1:
            return self._replace(stages=self.stages - 1)
        if self.rows > 16:  # the fewest that a product takes
            return self._replace(rows=self.rows // 2, warps=4)
        return None


class Tuning(NamedTuple):
    """How to divide the work on one GPU."""

    processors: int
    overlap: bool  # whether a kernel may launch while the one before it runs
    attention: Tiling
    few_rows: Tiling  # the MLP's, while its tiles do not fill the GPU
    many_rows: Tiling


def parts(width: int) -> tuple[int, int]:
    first = 1 << (width.bit_length() - 1)
    return first, width - first


def unsupported(arch: Architecture) -> str | None:
    """Why the kernels cannot run this architecture."""
    rest = parts(arch.width)[1]
    if arch.predictor != "transformer":
        return "It runs only the transformer predictor."
    if arch.width != arch.latent_dim or arch.projector_norm == "layer":
        return "It needs a predictor as wide as the latent, and projectors with no LayerNorm."
    if not 16 <= arch.width <= MAX_WIDTH or rest % 16 or rest.bit_count() > 1:
        return f"It needs a width up to {MAX_WIDTH} that is one or two powers of two from 16 up."
    if arch.head_dim not in (16, 32, 64) or arch.mlp % 16 or arch.projector_hidden % 16:
        return "It needs heads 16, 32 or 64 wide, and hidden layers that are multiples of 16."
    return f"It needs a window of at most {MAX_WINDOW}." if arch.window > MAX_WINDOW else None


def _splits(pieces: int, programs: int, processors: int) -> int:
    """The most equal shares of `pieces` with which `programs` still run at once."""
    return max(n for n in range(1, 17) if pieces % n == 0 and (n == 1 or n * programs <= processors))


class Launcher:
    """The three kernels on tensors of (tokens, rows, width)."""

    def __init__(self, arch: Architecture, tuning: Tuning) -> None:
        self.arch, self.tuning = arch, tuning
        self.parts = dict(zip("AB", parts(arch.width), strict=True))
        self.fitted: dict[tuple[str, Tiling], Tiling] = {}

    def _fitting(self, kernel: str, best: Tiling, launch: Callable[[Tiling], Tensor]) -> Tensor:
        """`launch` with the largest tiling that fits. Triton refuses one before it runs anything."""
        tiling: Tiling | None = self.fitted.get((kernel, best), best)
        while tiling:
            self.fitted[kernel, best] = tiling
            try:
                return launch(tiling)
            except OutOfResources:
                tiling = tiling.smaller()
        raise Error(f"This model's {kernel} does not fit this card's shared memory.")

    def _options(self, tiling: Tiling) -> dict[str, int]:
        options = {"ROWS": tiling.rows, "num_warps": tiling.warps, "num_stages": tiling.stages}
        return options | {
            "OVERLAP": self.tuning.overlap,
            "launch_pdl": self.tuning.overlap,
            "enable_fp_fusion": True,
        }

    def feed_forward(self, inputs: Tensor, layer: Mapping[str, Tensor]) -> Tensor:
        rows, hidden, tuning = inputs[..., 0].numel(), len(layer["down"]), self.tuning

        def launch(tiling: Tiling) -> Tensor:
            tiles, units = ceil(rows / tiling.rows), gcd(tiling.units, hidden)
            partials = inputs.new_empty(_splits(hidden // units, tiles, tuning.processors), *inputs.shape)
            fused.feed_forward[tiles, len(partials)](
                *(inputs, partials, layer["up"], layer["up.bias"], layer["down"], rows, hidden, units),
                **self.parts | self._options(tiling),
            )
            return partials

        many = rows > tuning.few_rows.rows * tuning.processors // 2
        return self._fitting("MLP", tuning.many_rows if many else tuning.few_rows, launch)

    def attention(
        self,
        inputs: Tensor,
        base: Tensor,
        layer: Mapping[str, Tensor],
        newest: int,
        tokens: int,
        rebase: bool,
    ) -> Tensor:
        """The partial sums of the last `tokens` positions. `rebase` computes `base` too."""
        arch, rows, queries = self.arch, len(base), min(tokens, newest)
        weights = tuple(layer[name] for name in ("q", "q.bias", "k", "v", "out"))

        def launch(tiling: Tiling) -> Tensor:
            tiles = ceil(rows / tiling.rows)
            free = self.tuning.processors - tiles * rebase
            splits = _splits(arch.heads, tiles * queries, free) if queries else 1
            partials = inputs.new_empty(splits, tokens, *base.shape)
            fused.attention[tiles, queries * splits + rebase](
                *(inputs, partials, base, weights, layer["base"], rows, newest, queries, tokens, splits),
                *(arch.window, arch.heads, max(16, 1 << (arch.heads - 1).bit_length()), arch.head_dim),
                **self.parts | self._options(tiling),
            )
            return partials

        return self._fitting("attention", self.tuning.attention, launch)

    def advance(
        self,
        target: Tensor,
        bias: Tensor,
        source: Tensor | None = None,
        partials: Tensor | None = None,
        base: Tensor | None = None,
        gate: Tensor | None = None,
        shift: Tensor | None = None,
        normed: Tensor | None = None,
        first: int = 0,
        offsets: bool = False,
    ) -> None:
        """`gate` and `shift` are views of the modulations, (rows, tokens, ...)."""
        tokens, rows, width = target.shape
        strides = next((each.stride()[:2] for each in (gate, shift) if each is not None), (0, 0))
        tiling = Tiling(4, 4, 1) if rows > 8 * self.tuning.processors else Tiling(2, 2, 1)
        fused.advance[(ceil(rows / tiling.rows),)](
            *(source, bias, partials, base, gate, target, shift, normed, rows, first, *strides),
            *(
                tokens,
                0 if partials is None else len(partials),
                offsets,
                width,
                1 << (width - 1).bit_length(),
            ),
            **self._options(tiling),
        )
