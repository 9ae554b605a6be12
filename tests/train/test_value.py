"""A bead on a horseshoe, with an exact model. Its two ends look near, and no episode goes far along it."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.models import tiny_checkpoint
from wmrt import Writer
from wmrt.data import open_dataset
from wmrt.spec import Vector
from wmrt.train.heads import Frozen
from wmrt.train.value import add_value, pace_for

END, SPEED = 2.6, 0.08  # radians, and radians a step


def place(angles):
    return torch.stack([angles.cos(), angles.sin()], -1)


def path_of(latents, blocks):
    angles = latents[:, -1:, 1].atan2(latents[:, -1:, 0]) + SPEED * blocks.sum(2).cumsum(1)
    return place(angles.clamp(-END, END))


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("beads") / "beads.h5"
    with Writer(path) as writer:
        for _ in range(150):
            actions = np.repeat(rng.choice([-1.0, 1.0], 3) * rng.uniform(0.9, 1, 3), 10)
            angles = [rng.uniform(-END, END)]
            for action in actions[:-1]:
                angles.append(np.clip(angles[-1] + SPEED * action, -END, END))
            writer.add({"place": place(torch.tensor(angles)).numpy(), "action": actions[:, None]})
    data = open_dataset(path)
    actions = data.action_space().model_copy(update={"mean": (0.0,), "std": (1.0,)})
    vectors = (Vector(name="place", mean=(0, 0), std=(1, 1)),)
    checkpoint = tiny_checkpoint(actions=actions, cameras=(), vectors=vectors, latent_dim=2)
    checkpoint.model.encode, checkpoint.model.path = lambda frames, vectors: vectors, path_of
    frozen = Frozen(checkpoint, data, 3, steps=300, calibrate=False)
    add_value(frozen)
    return frozen.checkpoint


@pytest.fixture(scope="module")
def pairs():
    starts, goals = torch.tensor(np.random.default_rng(1).uniform(-2.4, 2.4, (2, 500)), dtype=torch.float32)
    return starts, goals


def test_the_value_is_the_length_of_the_way_round_and_not_the_gap(fitted, pairs):
    starts, goals = pairs
    found = fitted.spec.value.blocks(fitted.value(place(starts), place(goals)).numpy())
    right = abs(goals - starts).numpy() / (5 * SPEED)
    assert right.max() > 11 and abs(found - right).mean() < 1 and abs(found - right).max() < 3


def test_the_proposal_sets_out_the_right_way_for_goals_that_no_episode_reached(fitted, pairs):
    starts, goals = (each[abs(pairs[1] - pairs[0]) > 3.5] for each in pairs)
    first = fitted.value.proposal(place(starts), place(goals), 5)[:, 0].mean(-1)
    assert len(first) > 20 and (first * (goals - starts).sign() > 0.5).all()


def test_a_proposal_that_makes_no_steady_progress_leaves_the_pace_to_the_search(fitted):
    stuck = SimpleNamespace(path=lambda latents, blocks: path_of(latents, 0 * blocks))
    latents = place(torch.linspace(-END, END, 100))
    assert (fitted.spec.value.pace, pace_for(stuck, fitted.value, latents)) == (0.4, 1)
