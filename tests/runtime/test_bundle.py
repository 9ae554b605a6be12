"""The bundle file: what it keeps, what other tools can do with it, and what is refused."""

import gc
import json
import weakref
import zipfile
from contextlib import suppress

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import wmrt
from tests.damage import damaged
from tests.models import images, plain_costs, tiny_bundle, tiny_checkpoint
from wmrt.runtime.bundle import Bundle

OBS, GOAL = images(2)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "model.wmrt"
    tiny_bundle(proposal=True).save(path)
    return path


def repacked(source, path, **changes):
    """A copy in which `changes`, by a member's stem, map its bytes to new ones, or to None to drop it."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            contents = changes.get(name.partition(".")[0], bytes)(old.read(name))
            if contents is not None:
                new.writestr(name, contents)
    return path


def setting(key, value):
    """A change to the manifest, at a dotted key."""

    def change(contents):
        node = manifest = json.loads(contents)
        *parents, leaf = key.split(".")
        for parent in parents:
            node = node[parent]
        node[leaf] = value
        return json.dumps(manifest)

    return change


def assert_same(first, second):
    assert first.manifest == second.manifest
    np.testing.assert_equal(dict(first.weights), dict(second.weights))
    np.testing.assert_equal(dict(first.reference), dict(second.reference))


def test_a_bundle_reads_back_and_saves_to_the_same_bytes(saved, tmp_path):
    bundle = Bundle.load(saved)
    assert_same(bundle, tiny_bundle(proposal=True))
    bundle.save(tmp_path / "again.wmrt")
    assert (tmp_path / "again.wmrt").read_bytes() == saved.read_bytes()


def test_the_unzipped_graphs_run_without_wmrt_and_give_pytorchs_results(saved, tmp_path):
    with zipfile.ZipFile(saved) as archive:
        archive.extractall(tmp_path)

    def run(name, **inputs):
        onnx.checker.check_model(tmp_path / name, full_check=True)
        assert {node.domain for node in onnx.load(tmp_path / name).graph.node} == {""}
        return ort.InferenceSession(tmp_path / name, providers=["CPUExecutionProvider"]).run(None, inputs)[0]

    checkpoint, actions = tiny_checkpoint(proposal=True), np.random.default_rng(0).normal(size=(6, 25, 2))
    latents = run("encoder.onnx", frames=np.stack([OBS, GOAL]))
    blocks = checkpoint.spec.actions.normalise(actions).reshape(6, 5, 10)
    predicted = run("rollout.onnx", latents=latents[None, :1].repeat(6, 0), actions=blocks)
    expected = plain_costs(checkpoint, OBS[None], GOAL, actions)
    np.testing.assert_allclose(np.square(predicted - latents[1]).sum(-1), expected, 1e-4)
    proposed = checkpoint.proposal(*torch.tensor(latents)[:, None], 5).detach()[:, :5]
    np.testing.assert_allclose(run("proposal.onnx", latents=latents[None]), proposed, atol=1e-4)


@pytest.mark.parametrize("location", ["../outside.bin", "{folder}/outside.bin"])
def test_a_graph_that_points_outside_the_bundle_changes_nothing(saved, tmp_path, location):
    """The outside file holds NaN, which would spoil any plan that read it."""
    np.full(saved.stat().st_size, np.nan, np.float32).tofile(tmp_path / "outside.bin")
    pointed = []

    def point_outside(contents):
        model = onnx.load_from_string(contents)
        for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
            if entry.key == "location":
                entry.value = location.format(folder=tmp_path)
                pointed.append(entry)
        return model.SerializeToString()

    (tmp_path / "inner").mkdir()
    graphs = dict.fromkeys(("encoder", "rollout", "proposal"), point_outside)
    changed = repacked(saved, tmp_path / "inner/model.wmrt", **graphs)
    plans = [wmrt.Planner.load(path, backend="cpu", threads=1).plan(OBS, GOAL) for path in (saved, changed)]
    assert pointed
    np.testing.assert_array_equal(plans[0].actions, plans[1].actions)


def test_a_manifest_edited_on_windows_gives_its_new_bounds(saved, tmp_path):
    def edit(contents):
        return setting("spec.actions.high", [0.25, 1])(contents).replace(", ", ",\r\n").encode("utf-8-sig")

    planner = wmrt.Planner.load(repacked(saved, tmp_path / "a.wmrt", manifest=edit), backend="cpu", threads=1)
    assert planner.plan(OBS, GOAL).actions[:, 0].max() <= 0.25


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"manifest": setting("version", 99)}, "has bundle format 99, .* Upgrade wmrt"),
        ({"manifest": setting("format", "other")}, "another program's manifest"),
        ({"manifest": setting("spec.architecture.depth", 1)}, "not the ones that its manifest describes"),
        (
            {"manifest": setting("spec.architecture.encoder_heads", 4)},
            "not the ones that its manifest describes",
        ),
        ({"manifest": setting("spec.frameskip", 4)}, "not the ones that its manifest describes"),
        ({"manifest": setting("spec.architecture.width", 10**9)}, "spec.architecture.width"),
        ({"manifest": setting("spec.actions.std", [1, 0])}, "spec.actions.std.1"),
        ({"manifest": setting("solver.elites", 1000)}, "more elites"),
        ({"manifest": setting("solver.samples", 10**9)}, "samples must be a whole number from 2 to"),
        ({"manifest": lambda old: b"[" * 100_000}, "not a wmrt bundle"),
        ({"manifest": lambda old: None}, "manifest.json"),
        ({"weights": lambda old: None}, "weights.safetensors"),
        ({"weights": lambda old: old[:-4] + bytes(4)}, "not the ones that its manifest describes"),
        ({"reference": lambda old: old[:-4]}, "damaged"),
    ],
)
def test_a_changed_bundle_is_refused_with_the_cause(saved, tmp_path, changes, message):
    with pytest.raises(wmrt.Error, match=message):
        Bundle.load(repacked(saved, tmp_path / "changed.wmrt", **changes))


def test_other_files_are_named_for_what_they_are(tmp_path):
    tiny_checkpoint().save(tmp_path / "ckpt.pt")
    (tmp_path / "empty").touch()
    messages = {
        "ckpt.pt": "Export it first",
        "empty": "not a wmrt bundle",
        "none": "no such file",
        "": "a folder",
    }
    for name, message in messages.items():
        with pytest.raises(wmrt.Error, match=message):
            Bundle.load(tmp_path / name)


def test_a_bundle_past_the_limit_is_refused_by_its_stated_size(saved, tmp_path):
    contents = bytearray(saved.read_bytes())
    entry = contents.rindex(b"weights.safetensors") - 46  # in the zip's directory
    contents[entry + 24 : entry + 28] = (2**32 - 2).to_bytes(4, "little")
    (tmp_path / "large.wmrt").write_bytes(contents)
    with pytest.raises(wmrt.Error, match="more than 4 GiB"):
        Bundle.load(tmp_path / "large.wmrt")


@settings(max_examples=300)
@given(st.data())
def test_damaged_bytes_give_a_short_error_or_the_same_bundle(saved, data):
    path = saved.with_name("damaged.wmrt")
    path.write_bytes(data.draw(damaged(saved.read_bytes())))
    try:
        bundle = Bundle.load(path)
    except wmrt.Error as error:
        assert str(path) in str(error) and "\n" not in str(error)
    else:
        assert_same(bundle, tiny_bundle(proposal=True))


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_dropped_planner_frees_its_weights_without_the_garbage_collector(saved, precision):
    gc.disable()
    try:
        planner = wmrt.Planner.load(saved, wmrt.CEM(samples=8, elites=2), "cpu", precision=precision)
        controller = wmrt.Controller(planner, replan_every=5)
        obs, goal = images(2)
        controller.reset(goal)
        controller.act(obs)
        planner.plan(obs, goal)
        weights = [weakref.ref(each) for each in planner.bundle.weights.values()]
        del planner, controller
        assert [each for each in weights if each() is not None] == []
    finally:
        gc.enable()


def test_any_flipped_bit_of_the_weights_header_gives_an_error_or_the_same_bundle(saved):
    contents, right, rng = saved.read_bytes(), Bundle.load(saved), np.random.default_rng(0)
    start, path = contents.index(b'{"__metadata__"') - 8, saved.with_name("flipped.wmrt")
    end = start + 8 + int.from_bytes(contents[start : start + 8], "little")
    for place in [*range(start, start + 8), *rng.integers(start, end + 64, 400)]:
        flipped = bytearray(contents)
        flipped[place] ^= 1 << rng.integers(8)
        path.write_bytes(flipped)
        with suppress(wmrt.Error):
            assert_same(Bundle.load(path), right)
