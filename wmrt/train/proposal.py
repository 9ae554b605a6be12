"""Fitting a proposal head on a frozen world model: from (latent, goal latent) to the actions between them."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor

from wmrt.data import Source, open_dataset
from wmrt.data.clips import finite_run
from wmrt.errors import Error, first_fault
from wmrt.files import PathLike
from wmrt.model.checkpoint import Checkpoint
from wmrt.model.heads.module import Proposal
from wmrt.runtime.prior import Prior
from wmrt.spec import ProposalSize, Spec
from wmrt.train.heads import Frozen, train_head
from wmrt.train.loop import Result
from wmrt.train.objective import seed_for, seeded
from wmrt.train.readout import add_readout, column_for
from wmrt.train.value import SHARES, add_value

_FURTHEST = 4  # goals lie up to this many of the longest horizons ahead
_LEAST_SPREAD = 0.1
_USUAL = (0.1, 0.9)  # the quantiles of latent distance that exact pairs cover well


class Pairs(NamedTuple):
    latents: Tensor  # (B, D)
    goals: Tensor  # (B, D)
    horizons: Tensor  # (B,), in blocks
    actions: Tensor  # (B, longest horizon, block_dim), normalised
    counted: Tensor  # like `actions`: whether each value is part of the answer


class PairSampler:
    """Training pairs from stretches of episodes.

    Most are exact: the goal is the frame one horizon later. Those alone would leave the head untrained on
    goals that are much nearer (a second plan's) or further. So it also gets pairs at other distances, but
    only where their latents are unusually near or far for the horizon; elsewhere they would blur the exact
    answer. A far goal's answer is the first part of the way, and a near goal's is the way and then rest.
    """

    def __init__(
        self,
        latents: Tensor,
        actions: np.ndarray,
        remaining: np.ndarray,
        spec: Spec,
        seed: int,
        rest: np.ndarray | None = None,
        stride: int = 1,
    ) -> None:
        """`remaining` counts the rows that follow each row in its episode.

        Every `stride`th row of an episode has a latent, and with `rest` the action that stays there.
        """
        assert spec.proposal is not None
        self._latents, self._remaining, self._frameskip = latents, remaining, spec.frameskip
        self._longest, self._generator = spec.proposal.horizon, np.random.default_rng(seed)
        span = self._longest * spec.frameskip
        self._actions = np.pad(spec.actions.normalise(actions), ((0, span), (0, 0)))
        self._rest, self._stride = None if rest is None else spec.actions.normalise(rest), stride
        rows = np.arange(len(remaining))
        firsts = np.maximum.accumulate(np.where(np.r_[True, remaining[:-1] == 0], rows, 0))
        pictured = (rows - firsts) % stride == 0
        self._places = pictured.cumsum() - 1
        self._starts = []
        for steps in range(spec.frameskip, span + 1, spec.frameskip):
            starts = np.flatnonzero(pictured & (remaining >= steps))
            self._starts.append(starts[finite_run(self._actions, starts, steps)])
        if not len(self._starts[-1]):
            raise Error(
                f"No episode has the {span + 1} steps without NaN that a horizon of {self._longest} needs. "
                "Use a smaller --horizon."
            )
        samples = [self._generator.choice(starts, 4096) for starts in self._starts]
        gaps = [self._gap(rows, rows + blocks * spec.frameskip) for blocks, rows in enumerate(samples, 1)]
        self._usual = np.quantile(gaps, _USUAL, axis=1)

    def _gap(self, rows: np.ndarray, goals: np.ndarray) -> np.ndarray:
        latents, places = self._latents.numpy(), self._places
        return np.linalg.norm(latents[places[goals]] - latents[places[rows]], axis=1)

    def draw(self, count: int) -> Pairs:
        rng, longest = self._generator, self._longest
        blocks = np.minimum(
            rng.integers(1, longest * 3 // 2 + 1, count), longest
        )  # most plans use the longest
        rows = np.empty(count, np.int64)
        for horizon, starts in enumerate(self._starts, 1):
            rows[blocks == horizon] = rng.choice(starts, (blocks == horizon).sum())
        steps = blocks * self._frameskip
        furthest = np.minimum(self._remaining[rows], _FURTHEST * longest * self._frameskip)
        other = np.where(rng.random(count) < 0.5, rng.integers(0, steps), rng.integers(steps, furthest + 1))
        other -= other % self._stride
        gap, (near, far) = self._gap(rows, rows + other), self._usual[:, blocks - 1]
        unusual = np.where(other < steps, gap < near, gap > far) & (rng.random(count) < 0.6)
        distance = np.where(unusual, other, steps)

        times = np.arange(longest * self._frameskip)
        actions = self._actions[rows[:, None] + times]
        counted, moving = (times < limit[:, None] for limit in (steps, np.minimum(steps, distance)))
        start, goal = self._places[rows], self._places[rows + distance]
        actions = np.where(moving[..., None], actions, 0 if self._rest is None else self._rest[goal, None])
        counted = np.broadcast_to((moving if self._rest is None else counted)[..., None], actions.shape)
        answer = (torch.tensor(x.reshape(count, longest, -1)) for x in (actions, counted))
        latents = self._latents[torch.from_numpy(np.stack([start, goal]))]
        return Pairs(latents[0], latents[1], torch.from_numpy(blocks), *answer)


def _loss(head: Proposal, pairs: Pairs) -> Tensor:
    errors = (head(pairs.latents, pairs.goals, pairs.horizons) - pairs.actions) ** 2
    return (errors * pairs.counted).sum() / pairs.counted.sum().clamp(min=1)


@torch.no_grad()
def _spread(frozen: Frozen, head: Proposal, prior: Prior) -> float:
    """How far held-out actions lie from the proposal, against how far they lie from the prior's mean."""
    encoding, blocks = frozen.encoding, head.size.horizon
    steps, dataset = blocks * encoding.spec.frameskip, frozen.dataset
    episodes = np.flatnonzero(frozen.held_out)
    if encoding.longest(episodes, steps) < steps:
        return 1.0
    rows = encoding.sample(episodes, steps)
    taken = encoding.actions[rows[:, None] + np.arange(steps)].reshape(len(rows), -1)
    before = np.maximum(rows[:, None] - (2, 1), dataset.offsets[dataset.locate(rows)[0], None])
    usual = prior.span(blocks, np.eye(blocks, dtype=np.float32).tobytes()).mean(encoding.actions[before])
    proposed = head(*(torch.from_numpy(encoding.latents(x)) for x in (rows, rows + steps)), blocks).flatten(1)
    errors = [np.nanmean(np.square(each - taken)) for each in (proposed.numpy(), usual)]
    return float(np.clip(np.sqrt(errors[0] / (errors[1] + 1e-12)), _LEAST_SPREAD, 1))


def add_proposal(frozen: Frozen, size: ProposalSize, start: Proposal | None = None) -> float:
    dataset, seed, lengths = frozen.dataset, frozen.seed, frozen.dataset.lengths[frozen.episodes]
    spec, rows = (
        frozen.checkpoint.spec.model_copy(update={"proposal": size}),
        dataset.starts(0, frozen.episodes),
    )
    remaining = np.repeat(lengths.cumsum(), lengths) - np.arange(len(rows)) - 1
    prior = Prior(spec, frozen.checkpoint.arrays) if spec.motion else None
    rest = None
    if prior:
        vectors = np.nan_to_num(frozen.encoding.inputs.vectors[frozen.rows])
        rest = np.broadcast_to(
            prior.at_rest(vectors, frozen.latents.numpy()), (len(vectors), spec.actions.dim)
        )
    actions = dataset.sound_actions[rows]
    sampler = PairSampler(
        frozen.latents, actions, remaining, spec, seed_for(seed, "pairs"), rest, frozen.encoding.stride
    )
    with seeded(seed, "proposal"):
        head = Proposal(size, spec.architecture.latent_dim, spec.block_dim)
    if start:
        head.load_state_dict(start.state_dict())
    loss = frozen.fit(head, lambda count: _loss(head, sampler.draw(count)), gently=bool(start))
    if prior:
        motion = prior.motion.model_copy(update={"spread": _spread(frozen, head, prior)})
        frozen.checkpoint = replace(frozen.checkpoint, spec=spec.model_copy(update={"motion": motion}))
    frozen.add("proposal", size, head)
    return loss


def fit_proposal(
    checkpoint: Checkpoint,
    data: Source,
    *,
    horizon: int = 5,
    hidden: int | None = None,
    state_column: str | None = None,
    with_value: bool = False,
    start: Checkpoint | None = None,
    **options: Any,
) -> tuple[Checkpoint, float]:
    """`checkpoint` with a new proposal, and its last training loss. `options` are those of `Frozen`.

    Encoding is most of the work, so a model that has no readout gets one too, if its state is known.
    `with_value` adds a value head. Fine-tuning passes the earlier model, whose heads to `start` from.
    """
    dataset, latent_dim = open_dataset(data), checkpoint.spec.architecture.latent_dim
    try:
        size = ProposalSize(hidden=hidden or min(max(6 * latent_dim, 256), 512), horizon=horizon)
    except ValidationError as error:
        raise Error(f"{first_fault(error)}.") from error
    column = column_for(checkpoint, dataset, state_column) if state_column or not checkpoint.readout else None
    frozen = Frozen(checkpoint, dataset, 1 + bool(column) + (SHARES if with_value else 0), **options)
    earlier = start.proposal if start else None
    loss = add_proposal(frozen, earlier.size if earlier else size, earlier)
    if with_value:
        loss = add_value(frozen, start.value if start else None)
    if column:
        add_readout(frozen, column)
    return frozen.checkpoint, loss


def train_proposal(source: PathLike, **options: Any) -> Result:
    """`wmrt train proposal`, with its options as keywords."""
    return train_head(fit_proposal, source, **options)


def train_value(source: PathLike, **options: Any) -> Result:
    """`wmrt train value`: every head for far goals, and for near ones."""
    return train_proposal(source, with_value=True, **options)
