"""wmrt's own checkpoint file."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.damage import damaged
from tests.models import tiny_bundle, tiny_checkpoint
from wmrt import Error
from wmrt.model.checkpoint import Checkpoint

ORIGINAL = replace(tiny_checkpoint(proposal=True), training={"step": 7})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "ckpt.pt"
    ORIGINAL.save(path)
    return path


def assert_original(found):
    assert (found.spec, found.training) == (ORIGINAL.spec, ORIGINAL.training)
    for part in ("model", "proposal"):
        pair = (getattr(each, part).state_dict() for each in (found, ORIGINAL))
        torch.testing.assert_close(*pair, rtol=0, atol=0)


def test_a_checkpoint_reads_back(saved):
    assert_original(Checkpoint.load(saved))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.update(version=5), "checkpoint format 5, and this wmrt reads up to 4. Upgrade"),
        (lambda file: file.pop("format"), "not a checkpoint written by `wmrt train`"),
        (lambda file: file.pop("spec"), "is damaged"),
        (lambda file: file["spec"]["architecture"].update(width=10**9), "architecture.width"),
        (lambda file: file["spec"]["architecture"].update(mlp=64), "has shape .* the architecture needs"),
        (lambda file: file["model"].popitem(), "lacks weights"),
        (lambda file: file["model"].update(extra=torch.ones(1)), "unknown weights .* extra"),
        (lambda file: file["model"]["predictor.positions"].fill_(torch.nan), "predictor.positions holds NaN"),
        (lambda file: file["model"].update({"predictor.positions": [1.0]}), "not all tensors"),
        (lambda file: file.update(model=None), "not all tensors"),
        (lambda file: file.update(proposal=None), "not all tensors"),
    ],
)
def test_a_changed_checkpoint_is_refused_with_the_cause(saved, tmp_path, change, message):
    contents = torch.load(saved, weights_only=True)
    change(contents)
    torch.save(contents, tmp_path / "ckpt.pt")
    with pytest.raises(Error, match=message):
        Checkpoint.load(tmp_path / "ckpt.pt")


def test_a_bundle_is_named_for_what_it_is(tmp_path):
    tiny_bundle().save(tmp_path / "model.wmrt")
    with pytest.raises(Error, match="is a bundle, not a checkpoint"):
        Checkpoint.load(tmp_path / "model.wmrt")


@settings(max_examples=150)
@given(st.data())
def test_damaged_bytes_give_a_short_error_or_the_same_checkpoint(saved, data):
    path = saved.with_name("damaged.pt")
    path.write_bytes(data.draw(damaged(saved.read_bytes())))
    try:
        found = Checkpoint.load(path)
    except Error as error:
        assert str(path) in str(error) and "\n" not in str(error)
    else:
        assert_original(found)
