"""Fitting the value head: value iteration inside a frozen world model, with no reward and no simulator."""

from copy import deepcopy

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from wmrt.data.clips import action_blocks
from wmrt.errors import Error
from wmrt.model.heads.module import FAR, Value
from wmrt.model.layers import quick_products
from wmrt.model.lewm import LeWM
from wmrt.spec import ProposalSize, ValueSize
from wmrt.train.heads import Frozen
from wmrt.train.objective import seed_for, seeded

STATES = 40_000  # at most this many are backed up
IMAGINED = 7  # successors of each, beside the recorded one
NEIGHBOURS = 64  # whose actions those take, so that the model is asked only about what it has seen
FOLLOW = 0.05  # the share of the way to the head that its target moves in a step
RADIUS = 0.5  # of a goal, against the usual distance that a block covers
GOALS = (0.35, 0.55, 0.1)  # the shares from later in the episode, from anywhere, and from the successors
AHEAD = 6  # the mean number of blocks to a later goal
LONGER = 3  # value iteration takes this many times the steps of another head
SHARES = LONGER + 1  # with its proposal
JUDGED = 2  # a recorded stretch leads to a goal if this many of its first blocks...
PROGRESS = 0.8  # ...each take this much of a block off the way
STEADY, RELIABLE = 0.4, 0.75  # a pace, and the share of proposals that must keep it
TRIED = 256  # pairs of a stretch and a goal that are judged, for each step of training


class Transitions:
    """Recorded latents, each with some of the places that one block of actions leads to."""

    def __init__(self, frozen: Frozen) -> None:
        spec, dataset = frozen.checkpoint.spec, frozen.dataset
        self._rng = np.random.default_rng(seed_for(frozen.seed, "transitions"))
        rows = frozen.encoding.sound(
            frozen.encoding.get_latent_rows(spec.frameskip, frozen.episodes), spec.frameskip
        )
        if not len(rows := np.sort(self._rng.permutation(rows)[:STATES])):
            raise Error(f"No episode of {dataset.path} has {spec.frameskip + 1} steps in a row without NaN.")
        episodes, steps = dataset.locate(rows)
        self._latents, self._places = frozen.latents, np.searchsorted(frozen.rows, rows)
        self._later = (dataset.lengths[episodes] - 1 - steps) // frozen.encoding.stride
        self._block = spec.frameskip // frozen.encoding.stride
        states, recorded = (frozen.latents[self._places + ahead] for ahead in (0, self._block))
        blocks = torch.from_numpy(action_blocks(frozen.encoding.actions, rows, 1, spec.frameskip))
        imagined = [self._imagine(frozen, some, states, blocks) for some in states.split(128)]
        self._successors = torch.cat([recorded[:, None], torch.cat(imagined)], 1)
        self.radius = RADIUS * float((recorded - states).norm(dim=1).mean()) + 1e-6

    @torch.no_grad()
    def _imagine(self, frozen: Frozen, some: Tensor, states: Tensor, blocks: Tensor) -> Tensor:
        near = torch.cdist(some, states).topk(min(NEIGHBOURS, len(states)), largest=False).indices
        chosen = near.gather(
            1, torch.from_numpy(self._rng.integers(near.shape[1], size=(len(some), IMAGINED)))
        )
        starts = some.repeat_interleave(IMAGINED, 0)[:, None]
        return frozen.checkpoint.model.rollout(starts, blocks[chosen.flatten()]).unflatten(0, chosen.shape)

    def draw(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Latents, their goals and their successors."""
        rng = self._rng
        drawn = rng.integers(len(self._places), size=count)
        indices = self._places[drawn]
        successors = self._successors[torch.from_numpy(drawn)]
        ahead = np.minimum(rng.geometric(1 / (AHEAD * self._block), count) - 1, self._later[drawn])
        chosen = np.stack([indices, indices + ahead, rng.integers(len(self._latents), size=count)])
        latents, later, anywhere = self._latents[torch.from_numpy(chosen)]
        rows = torch.arange(count)
        following = successors[rows, torch.from_numpy(rng.integers(1 + IMAGINED, size=count))]
        goals = torch.stack([later, anywhere, following])[
            torch.from_numpy(rng.choice(3, count, p=GOALS)), rows
        ]
        return latents, goals, successors


def add_value(frozen: Frozen, start: Value | None = None) -> float:
    """A latent is one block further from a goal than the best of its successors, unless it is there."""
    transitions, spec = Transitions(frozen), frozen.checkpoint.spec
    size = start.size if start else ValueSize(proposal=spec.proposal or ProposalSize())
    with seeded(frozen.seed, "value"):
        head = Value(size, spec.architecture.latent_dim, spec.block_dim)
    if start:
        head.load_state_dict(start.state_dict())
    target = deepcopy(head).requires_grad_(False)
    pairs = [
        *zip(*([*each.layers.parameters(), *each.out.parameters()] for each in (target, head)), strict=True)
    ]

    def away(latents: Tensor, goals: Tensor) -> Tensor:
        """0 at the goal, and 1 outside its radius."""
        return ((latents - goals).norm(dim=-1) / transitions.radius).clamp(max=1)

    def loss(count: int) -> Tensor:
        latents, goals, successors = transitions.draw(count)
        with quick_products():
            with torch.no_grad():
                for following, leading in pairs:
                    following.lerp_(leading, FOLLOW)
                after = target(successors, goals[:, None]).clamp(0, size.most) * away(
                    successors, goals[:, None]
                )
                wanted = away(latents, goals) * (1 + size.discount * after.amin(1))
            return F.smooth_l1_loss(head(latents, goals), wanted)

    last = frozen.fit(head, loss, gently=bool(start), times=LONGER)
    _fit_far_proposal(frozen, head, gently=bool(start))
    frozen.add(
        "value",
        size.model_copy(update={"pace": pace_for(frozen.checkpoint.model, head, frozen.latents)}),
        head,
    )
    return last


def _approaches(frozen: Frozen, value: Value, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The first rows of recorded stretches, and the places of far goals that they happen to approach.

    A recording seldom heads for where it will be much later. Keeping only the pairs that the value head
    approves joins parts of different episodes into direct routes, and every answer is a recorded one.
    """
    dataset, latents, blocks = frozen.dataset, frozen.latents, value.size.proposal.horizon
    skip, judged = frozen.checkpoint.spec.frameskip, min(JUDGED, blocks)
    starts = frozen.encoding.sound(
        frozen.encoding.get_latent_rows(blocks * skip, frozen.episodes), blocks * skip
    )
    if not len(starts):
        raise Error(f"No episode of {dataset.path} has {blocks * skip + 1} steps in a row without NaN.")
    rows = rng.choice(starts, TRIED * frozen.steps)
    episodes, steps = dataset.locate(rows)
    later = rows + rng.integers(blocks * skip, dataset.lengths[episodes] - steps)
    goals = np.searchsorted(frozen.rows, later, "right") - 1
    goals = np.where(rng.random(len(rows)) < 0.5, goals, rng.integers(len(latents), size=len(rows)))

    def distances(rows: np.ndarray) -> np.ndarray:
        parts = torch.from_numpy(np.stack([np.searchsorted(frozen.rows, rows), goals])).split(2048, 1)
        with quick_products():
            return value.size.blocks(torch.cat([value(*latents[each]) for each in parts]).numpy())

    before = distances(rows)
    gained = before - distances(rows + judged * skip)
    # Where few pairs are far or few make progress, the best of them serve.
    far = before >= min(FAR - 1, np.median(before))
    kept = far & (gained >= min(PROGRESS * judged, np.quantile(gained[far], 0.95)))
    return rows[kept], goals[kept]


def _fit_far_proposal(frozen: Frozen, value: Value, gently: bool) -> None:
    rng, blocks = np.random.default_rng(seed_for(frozen.seed, "approaches")), value.size.proposal.horizon
    rows, goals = _approaches(frozen, value, rng)
    places = np.stack([np.searchsorted(frozen.rows, rows), goals])

    def loss(count: int) -> Tensor:
        drawn = rng.integers(len(rows), size=count)
        taken = action_blocks(frozen.encoding.actions, rows[drawn], blocks, frozen.checkpoint.spec.frameskip)
        return F.mse_loss(value.proposal(*frozen.latents[places[:, drawn]], blocks), torch.from_numpy(taken))

    frozen.fit(value.proposal.requires_grad_(), loss, gently)


@torch.no_grad()
def pace_for(model: LeWM, value: Value, latents: Tensor) -> float:
    """Where the proposal nearly always makes steady progress, no more is asked, so that the search keeps it.

    Where it does not, the search has to find the way, and is asked for the most.
    """
    starts, goals = latents[torch.from_numpy(np.random.default_rng(0).integers(len(latents), size=(2, 1024)))]
    blocks, before = value.size.proposal.horizon, value(starts, goals)
    path = model.path(starts[:, None], value.proposal(starts, goals, blocks))
    paces = (before[:, None] - value(path, goals[:, None])).mean(1) / ((1 + blocks) / 2)
    slow = (paces < STEADY)[before > FAR]
    return STEADY if slow.sum() <= (1 - RELIABLE) * len(slow) else 1.0
