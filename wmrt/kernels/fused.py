"""The predictor's layers as three Triton kernels, so that no wide activation reaches memory.

`attention` and `feed_forward` leave partial sums, (splits, tokens, rows, width), one for each share of the
heads or hidden units: a few hundred rows then still fill the GPU. `advance` adds them up in a fixed order,
so results repeat exactly, and prepares the next branch's input.

Triton's blocks are powers of two, so a width is held as a tuple of parts, A wide and then (unless 0) B wide.
Inside a kernel, an `int` argument is a scalar tensor.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from wmrt import spec

Pointer = Block = tl.tensor
Parts = tl.tuple

MODULATION_EPS = tl.constexpr(spec.MODULATION_EPS)
NORM_EPS = tl.constexpr(spec.NORM_EPS)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _begin(rows: int, ROWS: tl.constexpr, OVERLAP: tl.constexpr) -> Parts:
    """This program's rows, and which are real. With OVERLAP, it was launched before its inputs were ready."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    return tl.minimum(row, rows - 1).to(tl.int64)[:, None], (row < rows)[:, None]


@triton.jit
def _load(starts: Pointer, A: tl.constexpr, B: tl.constexpr) -> Parts:
    parts = (tl.load(starts + tl.arange(0, A)[None, :]),)
    if B:
        parts += (tl.load(starts + A + tl.arange(0, B)[None, :]),)
    return parts


@triton.jit
def _store(starts: Pointer, parts: Parts, real: Block) -> None:
    for p in tl.static_range(len(parts)):
        columns = p * parts[0].shape[1] + tl.arange(0, parts[p].shape[1])[None, :]
        tl.store(starts + columns, parts[p].to(tl.float16), real)


@triton.jit
def _zeros(ROWS: tl.constexpr, A: tl.constexpr, B: tl.constexpr) -> Parts:
    parts = (tl.zeros((ROWS, A), tl.float32),)
    if B:
        parts += (tl.zeros((ROWS, B), tl.float32),)
    return parts


@triton.jit
def _columns(
    weight: Pointer, columns: Block, STRIDE: tl.constexpr, A: tl.constexpr, B: tl.constexpr
) -> Parts:
    """Some columns of a (width, STRIDE) matrix."""
    parts = (tl.load(weight + tl.arange(0, A)[:, None] * STRIDE + columns[None, :]),)
    if B:
        parts += (tl.load(weight + (A + tl.arange(0, B))[:, None] * STRIDE + columns[None, :]),)
    return parts


@triton.jit
def _expand(x: Parts, weight: Parts) -> Block:
    product = tl.dot(x[0], weight[0])
    if len(x) > 1:
        product = tl.dot(x[1], weight[1], product)
    return product


@triton.jit
def _contract(x: Block, weight: Parts, sums: Parts) -> Parts:
    parts = (tl.dot(x, weight[0], sums[0]),)
    if len(sums) > 1:
        parts += (tl.dot(x, weight[1], sums[1]),)
    return parts


@triton.jit
def _gelu(x: Block) -> Block:
    """A fit to the exact GELU, within 2.6e-5 before the hardware's tanh. `erf` would outlast the products."""
    square = tl.minimum(x * x, 49.0)
    inner = x * (0.79750788 + square * (0.037005646 - square * 0.00035151685))
    if INTERPRETED:
        tanh = 2 * tl.sigmoid(2 * tl.maximum(inner, -20.0)) - 1
    else:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], tl.float32, True, 1)
    half = 0.5 * x
    return half + half * tanh


@triton.jit(do_not_specialize=["rows"])
def feed_forward(
    inputs: Pointer,
    partials: Pointer,
    up: Pointer,
    up_bias: Pointer,
    down: Pointer,
    rows: int,
    HIDDEN: tl.constexpr,
    UNITS: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Grid: (row tiles, splits). `rows` counts those of every token."""
    row, real = _begin(rows, ROWS, OVERLAP)
    split, share = tl.program_id(1), HIDDEN // UNITS // tl.num_programs(1)
    x, sums = _load(inputs + row * (A + B), A, B), _zeros(ROWS, A, B)
    for block in range(split * share, (split + 1) * share):
        units = block * UNITS + tl.arange(0, UNITS)
        hidden = _expand(x, _columns(up, units, HIDDEN, A, B)) + tl.load(up_bias + units)[None, :]
        sums = _contract(_gelu(hidden).to(tl.float16), _load(down + units[:, None] * (A + B), A, B), sums)
    _store(partials + (split * rows + row) * (A + B), sums, real)


@triton.jit
def _attend(
    inputs: Pointer,
    token: int,
    weights: Parts,
    first: int,
    share: int,
    POSITION: tl.constexpr,
    HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    ROWS: tl.constexpr,
) -> Parts:
    """What `share` heads, from `first`, add to the token at POSITION. Tokens are `token` apart."""
    wq, q_bias, wk, wv, wo = weights
    INNER: tl.constexpr = HEADS * HEAD_DIM
    asking = _load(inputs + POSITION * token, A, B)
    offsets, scores = (), ()
    for i in tl.static_range(POSITION):
        offsets += (_load(inputs - (i + 1) * token, A, B),)
        scores += (tl.zeros((ROWS, SLOTS), tl.float32),)
    slot = tl.arange(0, SLOTS)[None, :]

    # Two loops, because shared memory can pipeline two of a head's matrices and not all four.
    for head in range(first, first + share):
        units = head * HEAD_DIM + tl.arange(0, HEAD_DIM)
        q = _expand(asking, _columns(wq, units, INNER, A, B)) + tl.load(q_bias + units)[None, :]
        k, known = _columns(wk, units, INNER, A, B), ()
        for i in tl.static_range(POSITION):
            known += (tl.where(slot == head, tl.sum(q * _expand(offsets[i], k), 1)[:, None], scores[i]),)
        scores = known

    top = tl.zeros((ROWS, SLOTS), tl.float32)
    for i in tl.static_range(POSITION):
        top = tl.maximum(top, scores[i])
    whole, shares = tl.exp(-top), ()
    for i in tl.static_range(POSITION):
        whole += tl.exp(scores[i] - top)
    for i in tl.static_range(POSITION):
        shares += (tl.exp(scores[i] - top) / whole,)

    sums = _zeros(ROWS, A, B)
    for head in range(first, first + share):
        units = head * HEAD_DIM + tl.arange(0, HEAD_DIM)
        v, mixed = _columns(wv, units, INNER, A, B), tl.zeros((ROWS, HEAD_DIM), tl.float32)
        for i in tl.static_range(POSITION):
            mixed += tl.sum(tl.where(slot == head, shares[i], 0.0), 1)[:, None] * _expand(offsets[i], v)
        sums = _contract(mixed.to(tl.float16), _load(wo + units[:, None] * (A + B), A, B), sums)
    return sums


@triton.jit(do_not_specialize=["rows", "newest", "queries", "tokens", "splits"])
def attention(
    inputs: Pointer,
    partials: Pointer,
    base: Pointer,
    weights: Parts,
    base_weight: Pointer,
    rows: int,
    newest: int,
    queries: int,
    tokens: int,
    splits: int,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    SLOTS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Grid: (row tiles, jobs). Each of the last `queries` positions has `splits` jobs; one more makes `base`.

    `inputs[p]` is the input at position p, and `inputs[-p]` that less the first token's.
    """
    row, real = _begin(rows, ROWS, OVERLAP)
    back, split, share = tl.program_id(1) // splits, tl.program_id(1) % splits, HEADS // splits
    starts, token = inputs + row * (A + B), rows.to(tl.int64) * (A + B)  # ty: ignore[missing-attribute]
    if back == queries:
        sums = _zeros(ROWS, A, B)
        STEP: tl.constexpr = 64 if (A + B) % 64 == 0 else 16  # the whole matrix would fill shared memory
        for first in range(0, A + B, STEP):
            units = first + tl.arange(0, STEP)
            origin = tl.load(starts + units[None, :])
            sums = _contract(origin, _load(base_weight + units[:, None] * (A + B), A, B), sums)
        _store(base + row * (A + B), sums, real)
    else:
        out = partials + (split * tokens + tokens - 1 - back) * token + row * (A + B)
        for position in tl.static_range(1, WINDOW):
            if position == newest - back:
                found = _attend(
                    starts, token, weights, split * share, share, position, HEADS, SLOTS, HEAD_DIM, A, B, ROWS
                )
                _store(out, found, real)


@triton.jit
def _norm(x: Block, inside: Block, eps: tl.constexpr, WIDTH: tl.constexpr) -> Block:
    centred = tl.where(inside, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    return centred * tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / WIDTH + eps)


@triton.jit(do_not_specialize=["rows", "first"])
def advance(
    source: Pointer,
    bias: Pointer,
    partials: Pointer,
    base: Pointer,
    gate: Pointer,
    target: Pointer,
    shift: Pointer,
    normed: Pointer,
    rows: int,
    first: int,
    row_stride: int,
    token_stride: int,
    TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
    OFFSETS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`target = source + gate * (bias + base + partials)`, and `normed` is that normalised and modulated.

    Any pointer but `bias` and `target` may be None. With no `partials`, each token has its own bias: its
    position. The tokens are at positions from `first` on. `gate`, `shift` and the scale after it have the two
    strides. With OFFSETS, `normed` is as `attention` reads it.
    """
    row, real = _begin(rows, ROWS, OVERLAP)
    column = tl.arange(0, COLUMNS)[None, :]
    inside, place = column < WIDTH, first + tl.zeros_like(column)
    own, token, real = row * WIDTH + column, rows.to(tl.int64) * WIDTH, real & inside  # ty: ignore[missing-attribute]
    if OFFSETS:
        origin = tl.load(normed + own, inside & (place > 0), 0.0).to(tl.float32)
    xs, modulations = (), ()
    for t in tl.static_range(TOKENS):  # every load comes before any store, so that they overlap
        modulation = row * row_stride + t * token_stride + column
        x = tl.load(bias + (t * WIDTH if partials is None else 0) + column, inside, 0.0).to(tl.float32)
        x += tl.zeros((ROWS, COLUMNS), tl.float32)
        present = inside
        if base is not None:
            x += tl.load(base + own, inside, 0.0)
            present = inside & (place + t > 0)
        for split in tl.static_range(SPLITS):
            x += tl.load(partials + (split * TOKENS + t) * token + own, present, 0.0)
        if gate is not None:
            x *= tl.load(gate + modulation, inside, 0.0)
        if source is not None:
            x += tl.load(source + t * token + own, inside, 0.0)
        xs += (x,)
        if shift is not None:
            modulations += (
                tl.load(shift + modulation, inside, 0.0),
                tl.load(shift + WIDTH + modulation, inside, 0.0),
            )
    tl.debug_barrier()  # `target` may be `source`, and several warps may read one element
    for t in tl.static_range(TOKENS):
        x = xs[t]
        tl.store(target + t * token + own, x, real)
        if shift is not None:
            x = _norm(x, inside, MODULATION_EPS, WIDTH) * modulations[2 * t + 1] + modulations[2 * t]
        if normed is not None:
            x = _norm(x, inside, NORM_EPS, WIDTH)
            tl.store(normed + (first + t if OFFSETS else t) * token + own, x.to(tl.float16), real)
        if OFFSETS:
            origin = tl.where(first + t == 0, x, origin)
            tl.store(normed - (first + t) * token + own, (x - origin).to(tl.float16), real & (place + t > 0))
