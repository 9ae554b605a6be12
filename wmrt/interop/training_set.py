"""Whether a dataset is one that a model can predict, which tells if it is the model's training set."""

import numpy as np
import torch

from wmrt.model.lewm import LeWM

STATES = 256
# On their own data, trained models gain 0.97 to 1.2, with a standard error under 0.05.
GAINS, MOST_DOUBT = (0.7, 1.5), 0.3


@torch.no_grad()
def has_learnt(model: LeWM, block_dim: int) -> bool:
    """Whether the model acts like a trained one, judged with no data.

    In a trained model the next latent stays near the last, and the action matters. A random one forgets its
    latent at each step, and one whose training has hardly begun ignores the action.
    """
    generator = torch.Generator().manual_seed(0)

    def step(latents: torch.Tensor) -> torch.Tensor:
        return model.rollout(latents[:, None], torch.randn(STATES, 1, block_dim, generator=generator))

    latents = step(step(torch.randn(STATES, model.arch.latent_dim, generator=generator)))
    one, other = step(latents), step(latents)
    apart = 2 * latents.var(0).sum()
    moved, effect = ((one - each).square().sum(-1).mean() / apart for each in (latents, other))
    return bool(moved < 0.6 and effect > 0.005)


@torch.no_grad()
def predicts(model: LeWM, pairs: np.ndarray, blocks: np.ndarray) -> bool:
    """Whether the actions of some transitions have the effect that a trained model expects.

    `pairs` are frames, (N, 2, H, W, 3), and `blocks`, (N, T, A), the actions between them. Predicting each
    with its own actions, and not another's, should gain as much as the two predictions differ. The ratio is
    near 0 on unrelated data, and far from 1 where the actions' scale is wrong.
    """
    now, later = torch.cat([model.encode(each) for each in torch.tensor(pairs).split(8)]).unbind(1)
    own = torch.tensor(blocks)
    right, wrong = (model.rollout(now[:, None], each) for each in (own, own.roll(len(own) // 2, 0)))
    gained = (wrong - later).square().sum(-1) - (right - later).square().sum(-1)
    expected = (right - wrong).square().sum(-1)
    gain = gained.sum() / expected.sum()
    doubt = (gained - gain * expected).norm() / expected.sum()
    return bool(GAINS[0] <= gain <= GAINS[1] and doubt <= MOST_DOUBT)
