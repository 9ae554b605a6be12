"""Each loss against a case worked by hand or by an independent oracle, and where its gradient goes."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.oracles.swm import swm_module
from tests.train.runs import tiny_recipe
from wmrt.model.lewm import Seen
from wmrt.model.randomise import randomise
from wmrt.spec import Architecture
from wmrt.train.objective import TERMS, Objective
from wmrt.train.recipe import Recipe
from wmrt.train.term import Pass, Sizes

ARCH = Architecture(latent_dim=2, window=1, image_size=1, patch_size=1, encoder_width=2, encoder_heads=1)
EVERYTHING = {"tdv.weight": 1.0, "model.dropout": 0.0, "casc.scale": 50.0, "casc.cap": 50.0}


class Function(nn.Module):
    """A known function in place of a learned head."""

    def __init__(self, function):
        super().__init__()
        self.forward = function


def term(name, arch=ARCH, **settings):
    return TERMS[name](getattr(Recipe(), name).model_copy(update=settings), Sizes(arch, 2, 2))


def shared(model=None, **tensors):
    fields = dict.fromkeys(Pass.__dataclass_fields__)
    return Pass(
        **fields | {name: torch.as_tensor(x).float() for name, x in tensors.items()} | {"model": model}
    )


def test_prediction_is_the_mean_squared_error_to_the_next_latent():
    loss = term("prediction")(shared(latents=[[[9, 9], [1, 2]]], predicted=[[[2, 5]]]))
    assert loss.item() == (1 + 9) / 2


def test_sigreg_by_hand():
    # Two latents project to +1 and -1: mean cos is cos t, and mean sin is 0. Knots 0, 1.5, 3; h = 1.5.
    loss = term("sigreg", knots=3)(shared(latents=[[[1, 7]], [[-1, 3]]]), torch.tensor([[1.0], [0.0]]))
    error = {t: (math.cos(t) - math.exp(-t * t / 2)) ** 2 * math.exp(-t * t / 2) for t in (1.5, 3)}
    assert loss.item() == pytest.approx(2 * (3 * error[1.5] + 1.5 * error[3]))


def test_sigreg_matches_stable_worldmodel_on_the_same_directions():
    latents = (
        0.3 + 0.7 * torch.randn(32, 4, 24, generator=torch.Generator().manual_seed(0))
    ).requires_grad_()
    sigreg = term("sigreg", Architecture(latent_dim=24))
    ours = sigreg(shared(latents=latents), **sigreg.draw(torch.Generator().manual_seed(5), 32))
    torch.manual_seed(5)
    theirs = swm_module("wm.loss").SIGReg()(latents.transpose(0, 1))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, latents), torch.autograd.grad(theirs, latents))


def test_tdv_adds_the_motion_of_the_frame_difference_seen_from_the_earlier_frame():
    tdv = term("tdv", depth=1)
    tdv.motion = Function(lambda difference, context: difference[:, 0, 0, :2] + context[:, 0])
    pixels, tokens = [[[[[1, 1, 0]]], [[[3, 0, 0]]]]], [[[[[10, 0]]], [[[99, 99]]]]]
    loss = tdv(shared(pixels=pixels, tokens=tokens, latents=[[[1, 1], [10, 2]]]))
    assert loss.item() == ((1 + 2 + 10 - 10) ** 2 + (1 - 1 + 0 - 2) ** 2) / 2


def test_a_motion_block_is_a_pre_norm_decoder_layer():
    recipe = tiny_recipe("tdv")
    block = randomise(objective_of(recipe).terms["tdv"].motion.blocks[0])
    oracle = nn.TransformerDecoderLayer(16, 2, 32, 0, "gelu", 1e-12, batch_first=True, norm_first=True)
    names = {
        "self_attn.in_proj_": "qkv",
        "self_attn.out_proj.": "out",
        "multihead_attn.out_proj.": "cross_out",
    }
    names |= {
        "linear1.": "up",
        "linear2.": "down",
        "norm1.": "attn_norm",
        "norm2.": "cross_norm",
        "norm3.": "mlp_norm",
    }
    ours, state = block.state_dict(), {}
    for kind in ("weight", "bias"):
        state |= {theirs + kind: ours[f"{name}.{kind}"] for theirs, name in names.items()}
        state[f"multihead_attn.in_proj_{kind}"] = torch.cat(
            [ours[f"cross_q.{kind}"], ours[f"cross_kv.{kind}"]]
        )
    oracle.load_state_dict(state)
    x, context = torch.randn(2, 3, 5, 16, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(block(x, False, context), oracle(x, context))
    torch.testing.assert_close(block(x, True, context), oracle(x, context)[:, :1])


def test_psg_reads_every_state_from_the_encoder_and_the_later_ones_from_the_predictor():
    psg = term("psg")
    psg.head = Function(lambda z: 2 * z)
    loss = psg(shared(latents=[[[1, 0], [0, 1]]], predicted=[[[1, 1]]], states=[[[0, 0], [0, 1]]]))
    assert loss.item() == (4 + 0 + 0 + 1) / 4 + (4 + 1) / 2


def test_fra_adds_its_two_branches():
    fra = term("fra", heads=1)
    fra.project = fra.query = fra.out = nn.Identity()
    fra.key_value = Function(lambda z: torch.cat([z, z], -1))
    # The mean action embedding is (√2 ln 3, 0), so a key (1, 0) gets three times the weight of a key (0, y).
    embedded = [[[2 * 2**0.5 * math.log(3), 1], [0, -1]]]
    loss = fra(shared(latents=[[[9, 9], [0, 1], [0, 2]]], predicted=[[[1, 0], [0, 4]]], embedded=embedded))
    projection = (1 + 1 + 0 + 0) / 4
    action = (0.6**2 + 0.2**2) / 2  # (3/4, 1) normalises to (0.6, 0.8), and (0, 1.5) to (0, 1)
    assert loss.item() == pytest.approx(projection + action)


def test_svic_compares_directions_of_the_shifted_and_the_plain_latent():
    model = SimpleNamespace(
        see=lambda pixels: Seen(pixels[:, :, -1, -1, :2], None), fuse=lambda seen, _: seen
    )
    given = shared(model, pixels=torch.ones(1, 1, 2, 2, 3), latents=[[[5, 0]]], summaries=[[[1, 1]]])
    loss = term("svic")(
        given, offsets=torch.tensor([[[2.0, 3.0, 50.0]]])
    )  # the last pixel becomes (3, 4, 51)
    assert loss.item() == pytest.approx((0.4**2 + 0.8**2) / 2)


def test_svic_offsets_have_a_part_for_the_frame_and_a_part_for_the_channel():
    generator = torch.Generator().manual_seed(0)
    offsets = term("svic", brightness=0.04, colour=0.03).draw(generator, 20_000)["offsets"]
    assert offsets.shape == (20_000, 2, 3) and offsets.abs().max() <= 0.07
    expected = torch.full((3, 3), 0.04**2 / 3) + torch.eye(3) * 0.03**2 / 3
    torch.testing.assert_close(offsets.flatten(0, 1).T.cov(), expected, rtol=0.05, atol=0)


def test_casc_counts_only_action_gaps_above_the_median():
    model = SimpleNamespace(action_encoder=nn.Identity(), predict=lambda latents, actions: 0.1 * actions)
    actions = torch.tensor([0.0, 1, 3, 10])[:, None, None].expand(4, 1, 2)
    given = shared(model, actions=actions, latents=torch.zeros(4, 2, 2), predicted=0.1 * actions)
    noise = torch.tensor([0.0, 0, -1, 0])[:, None, None]
    loss = term("casc", scale=0.5, cap=4)(given, order=torch.tensor([1, 2, 3, 0]), noise=noise)
    # Gaps are 1, 2, 6 and 10. The last two count, with margins 3 and 4 (capped) and distances 0.6 and 1.
    assert loss.item() == pytest.approx((2.4 + 3) / 2)


def test_ld_recovers_the_noise_added_to_the_future():
    ld = term("ld")
    ld.head = Function(lambda x: x[..., 0:2] - x[..., 2:4] + x[..., 4:6] * x[..., 6:])
    given = shared(latents=[[[9, 9], [1, 2]]], predicted=[[[1, 1]]], embedded=[[[4, 0]]])
    loss = ld(given, sigma=torch.tensor([[[0.5]]]), noise=torch.tensor([[[2.0, -2.0]]]))
    assert loss.item() == ((2 - 1 + 2 - 2) ** 2 + (1 - 1 + 0 + 2) ** 2) / 2


def objective_of(recipe):
    return Objective(recipe, Sizes(recipe.model, 10, 2))


def example(recipe):
    objective = randomise(objective_of(recipe))
    generator = torch.Generator().manual_seed(0)
    inputs = {
        "frames": torch.randint(256, (8, 4, 16, 16, 3), generator=generator, dtype=torch.uint8),
        "actions": torch.randn(8, 3, 10, generator=generator),
        "states": torch.randn(8, 4, 2, generator=generator),
        "vectors": torch.empty(8, 4, 0),
    }
    return objective, inputs | objective.draw(0, 8)


ALL_STEPS = {"z0", "z1", "z2", "z3"}


@pytest.mark.parametrize(
    ("name", "detach", "expected"),
    [
        ("prediction", False, {"predicted", "z1", "z2", "z3"}),
        ("prediction", True, {"predicted"}),
        ("sigreg", True, ALL_STEPS),
        ("tdv", True, {*ALL_STEPS, "tokens", "head"}),
        ("psg", True, {*ALL_STEPS, "predicted", "head"}),
        ("fra", True, {"predicted", "embedded", "head"}),
        ("svic", True, {"encoder", "projector"}),
        ("casc", True, {"z0", "z1", "z2", "action_encoder", "predictor", "pred_proj"}),
        ("ld", True, {"predicted", "embedded", "head"}),
    ],
)
def test_gradients_reach_exactly_what_the_papers_say(name, detach, expected):
    objective, inputs = example(tiny_recipe(settings=EVERYTHING | {"prediction.detach_target": detach}))
    whole = objective.share(inputs, tokens=True)
    leaves = {
        key: getattr(whole, key).detach().requires_grad_()
        for key in ("tokens", "latents", "embedded", "predicted")
    }
    noise = {key.split(".")[1]: x for key, x in inputs.items() if key.startswith(f"{name}.")}
    objective.terms[name](Pass(**vars(whole) | leaves), **noise).backward()

    parts = {key: [leaves[key].grad] for key in ("tokens", "embedded", "predicted")}
    if (by_step := leaves["latents"].grad) is not None:
        parts |= {f"z{step}": [by_step[:, step]] for step in range(4)}
    for key, module in [*objective.model.named_children(), ("head", objective.terms[name])]:
        parts[key] = [parameter.grad for parameter in module.parameters()]
    assert {key for key, grads in parts.items() if any(x is not None and x.any() for x in grads)} == expected
    assert all(x is not None for x in parts["head"])


def test_the_total_is_the_papers_weighted_sum_and_terms_compose():
    objective, inputs = example(tiny_recipe(settings={"tdv.weight": 0.5}))
    losses, _ = objective(inputs)
    weights = {
        "prediction": 1,
        "sigreg": 0.09,
        "tdv": 0.5,
        "psg": 0.2,
        "fra": 0.08,
        "svic": 0.03,
        "casc": 0.02,
        "ld": 0.01,
    }
    assert losses.keys() == {"loss", *weights}
    torch.testing.assert_close(losses["loss"], sum(weight * losses[name] for name, weight in weights.items()))


def test_casc_has_a_finite_gradient_when_both_branches_agree():
    """So they do in a fresh model, whose modulation is zero."""
    objective = objective_of(tiny_recipe(settings=EVERYTHING))
    objective(example(tiny_recipe(settings=EVERYTHING))[1])[0]["loss"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in objective.parameters())
