"""Where an imported model's action statistics, frameskip, bounds and task come from."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest

import wmrt
from tests.interop.upstream import (
    MEAN,
    SMALL,
    STD,
    model_config,
    old_names,
    prefixed,
    save,
    upstream_model,
    write_data,
)
from wmrt.interop.checkpoints import load_checkpoint
from wmrt.interop.published import PUBLISHED, Published, hash_tensors
from wmrt.interop.writing import write_swm
from wmrt.tasks import get_task


@pytest.fixture
def weights(tmp_path):
    return save(tmp_path / "run", upstream_model().state_dict(), model_config())


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Weights with the published head counts and no config, whose hash is in the table."""
    model = upstream_model(SMALL.model_copy(update={"heads": 16}))
    path = save(tmp_path / "download", model.state_dict(), None)
    monkeypatch.setitem(
        PUBLISHED, hashlib.sha256(path.read_bytes()).hexdigest(), Published("pusht", MEAN, STD)
    )
    return path


def test_statistics_are_never_guessed(weights):
    with pytest.raises(wmrt.Error, match="Pass --data with the set that it was trained on"):
        load_checkpoint(weights, task="tworoom")


def test_data_gives_statistics_frameskip_and_its_own_range(weights, tmp_path):
    spec = load_checkpoint(weights, data=write_data(tmp_path / "data.h5")).spec
    assert (spec.architecture, spec.frameskip, spec.task) == (SMALL, 5, None)
    actions = [spec.actions.mean, spec.actions.std, spec.actions.low, spec.actions.high]
    np.testing.assert_allclose(actions, [MEAN, STD, (-0.1, -0.6), (0.5, 0.4)], atol=1e-6)


@pytest.mark.parametrize(("asked", "recorded"), [("TwoRoom", None), (None, "tworoom")])
def test_a_task_gives_its_bounds(asked, recorded, weights, tmp_path):
    spec = load_checkpoint(weights, asked, write_data(tmp_path / "data.h5", task=recorded)).spec
    assert (spec.task, spec.actions.low, spec.actions.high) == ("tworoom", (-1, -1), (1, 1))


@pytest.mark.parametrize(
    ("dimensions", "frameskip", "task", "recorded", "message"),
    [
        (3, None, None, None, "not a whole number of actions of 3 dimensions"),
        (5, 5, None, None, "not 5 actions of 5 dimensions"),
        (2, None, "cube", None, "2 dimensions, and cube's have 5"),
        (2, None, "pusht", "tworoom", "for the task tworoom, not pusht"),
    ],
)
def test_data_that_cannot_be_the_training_set_is_refused(
    dimensions, frameskip, task, recorded, message, tmp_path
):
    config = {"model": model_config(), "data": {"dataset": {"frameskip": frameskip}}}
    weights = save(tmp_path, upstream_model().state_dict(), config)
    data = write_data(tmp_path / "data.h5", [0] * dimensions, [1] * dimensions, recorded)
    with pytest.raises(wmrt.Error, match=message):
        load_checkpoint(weights, task, data)


def test_a_published_hash_gives_everything(published):
    spec = load_checkpoint(published).spec
    assert (spec.task, spec.frameskip, spec.architecture.heads) == ("pusht", 5, 16)
    assert (spec.actions.mean, spec.actions.std, spec.actions.low) == (
        MEAN,
        STD,
        get_task("pusht").action_low,
    )
    with pytest.raises(wmrt.Error, match="for the task pusht, not reacher"):
        load_checkpoint(published, task="reacher")


def test_a_known_model_is_recognised_by_its_tensors_in_any_container(tmp_path, monkeypatch):
    model = upstream_model(SMALL.model_copy(update={"heads": 16}))
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    monkeypatch.setitem(PUBLISHED, hash_tensors(tensors.values()), Published("pusht", MEAN, STD))
    lightning = {
        "state_dict": prefixed("model.", old_names(model)) | {"sigreg.t": tensors["projector.net.0.bias"]}
    }
    paths = [
        save(tmp_path / "lightning", lightning, None, "lewm_weights.ckpt"),
        save(tmp_path / "compiled", prefixed("_orig_mod.", tensors), None, "model.safetensors"),
        save(tmp_path / "other-config", tensors, {"seed": 1}),
    ]
    for path in paths:
        spec = load_checkpoint(path).spec
        assert (spec.task, spec.actions.std, spec.architecture.heads) == ("pusht", STD, 16)

    checkpoint = load_checkpoint(paths[0])
    rescaled = spec.model_copy(update={"actions": spec.actions.model_copy(update={"std": (2.0, 2.0)})})
    exported = write_swm(replace(checkpoint, spec=rescaled), tmp_path / "exported")
    assert load_checkpoint(exported).spec.actions.std == (2, 2)

    tensors["projector.net.0.bias"][0] += 1e-3
    with pytest.raises(wmrt.Error, match="Pass --encoder-heads"):
        load_checkpoint(save(tmp_path / "fine-tuned", tensors, None))


@pytest.mark.parametrize(("shift", "taken"), [(1e-4, 1e-4), (0.01, 0)])
def test_data_may_refine_published_statistics_and_no_more(shift, taken, published, tmp_path):
    spec = load_checkpoint(published, data=write_data(tmp_path / "data.h5", np.add(MEAN, shift))).spec
    np.testing.assert_allclose(spec.actions.mean, np.add(MEAN, taken), atol=1e-6)


@pytest.mark.parametrize(("mean", "std"), [(MEAN, (0.6, 0.5)), ((0, 0), STD), ((0,), (1,))])
def test_data_that_disagrees_with_published_statistics_is_refused(mean, std, published, tmp_path):
    with pytest.raises(wmrt.Error, match="not the training set of the published pusht model"):
        load_checkpoint(published, data=write_data(tmp_path / "data.h5", mean, std))


def test_the_published_table_fits_its_tasks():
    for each in PUBLISHED.values():
        assert len(each.mean) == len(each.std) == len(get_task(each.task).action_low)


def test_wmrts_own_checkpoint_keeps_its_statistics(weights, tmp_path):
    own = load_checkpoint(weights, data=write_data(tmp_path / "data.h5"))
    own.save(tmp_path / "own" / "ckpt.pt")
    other = write_data(tmp_path / "other.h5", mean=(3, 3))
    assert load_checkpoint(tmp_path / "own", data=other).spec == own.spec
    named = load_checkpoint(tmp_path / "own", task="tworoom").spec
    assert (named.task, named.actions.high, named.actions.mean) == ("tworoom", (1, 1), own.spec.actions.mean)
