"""Exporting over a bundle keeps each of its settings, or is refused."""

from pathlib import Path

import pytest

from tests.commands import wmrt
from tests.models import tiny_checkpoint
from tests.runtime.robots import checkpoint, recordings
from wmrt import CEM, Error
from wmrt.export import export
from wmrt.runtime.bundle import Bundle, Verdict, store_verdict

BOX = "KeepOut('place', [10, 10], [20, 20])"
FAILED = Verdict(passed=False, failed_checks=("It predicts",))


@pytest.fixture(autouse=True)
def checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in (0, 1):
        tiny_checkpoint(seed, readout=True).save(f"{seed}.pt")
    monkeypatch.setattr("wmrt.runtime.backends.engines.Toolchain.build", lambda *_: b"an engine")
    monkeypatch.setenv("WMRT_CACHE", str(tmp_path / "cache"))


def list_cost_classes(path):
    return [type(part).__name__ for _, part in Bundle.load(path).cost.parts]


def test_control_settings_precision_and_a_tuned_solver_stay_until_others_are_given():
    options = {"history": 2, "replan_every": 5, "cost": "Goal() + 0.1 * Smooth()", "precision": "int8"}
    solver = CEM(samples=40, iterations=2, elites=4)
    export("0.pt", "m.wmrt", **options).bundle.with_settings(solver).save("m.wmrt")
    control = Bundle.load("m.wmrt").manifest.control
    bundle = export("1.pt", "m.wmrt", action_high=0.5).bundle
    assert (bundle.manifest.control, bundle.manifest.precision, bundle.solver) == (control, "int8", solver)
    manifest = export("1.pt", "m.wmrt", replan_every=10, precision="fp32", cost="Goal()").bundle.manifest
    assert (manifest.control.history, manifest.control.replan_every, manifest.precision) == (2, 10, "fp32")
    assert list_cost_classes("m.wmrt") == ["Goal"]


def test_settings_in_steps_do_not_pass_to_a_model_with_another_window():
    export("0.pt", "m.wmrt", history=3, replan_every=20)
    tiny_checkpoint(window=1).save("short.pt")
    control = export("short.pt", "m.wmrt").bundle.manifest.control
    assert (control.history, control.replan_every) == (None, None)


def test_a_box_outlasts_a_new_cost_reaches_the_partner_file_and_is_never_lost():
    export("0.pt", "m.wmrt", "m.trt")
    export("0.pt", "m.wmrt", cost=f"Goal() + {BOX}")
    assert list_cost_classes("m.trt") == ["Goal", "KeepOut"]
    export("1.pt", "m.wmrt")
    assert list_cost_classes("m.trt") == list_cost_classes("m.wmrt") == ["Goal", "KeepOut"]
    export("0.pt", "m.wmrt", cost="Goal() + Smooth()")
    assert list_cost_classes("m.wmrt") == ["Goal", "Smooth", "KeepOut"]
    other_box = export("0.pt", "m.wmrt", cost=f"Goal() + {BOX.replace('20', '30')}").bundle.cost.limits
    assert [box.high for _, box in other_box.parts] == [(30, 30)]
    tiny_checkpoint().save("no-readout.pt")
    for cost in (None, "Goal()"):
        with pytest.raises(Error, match="would be lost"):
            export("no-readout.pt", "m.wmrt", cost=cost)


def test_a_verdict_stays_with_its_weights():
    export("0.pt", "m.wmrt", "m.trt")
    store_verdict("m.wmrt", FAILED)
    assert Bundle.load("m.trt").manifest.verdict == FAILED
    assert export("0.pt", "m.wmrt", replan_every=5).bundle.manifest.verdict == FAILED
    assert export("1.pt", "m.wmrt").bundle.manifest.verdict is None


def test_action_types_of_an_export_stay_or_the_next_export_is_refused():
    checkpoint("steps").save("steps.pt")
    command = ("export", "steps.pt", "-o", "m.wmrt")
    data = f"--data={recordings('steps').path}"
    wmrt(*command, data, "--action-types=delta,delta,position")
    contents = Path("m.wmrt").read_bytes()
    with pytest.raises(Error, match="delta,delta,position need --data"):
        wmrt(*command)
    assert Path("m.wmrt").read_bytes() == contents
    wmrt(*command, data)
    assert Bundle.load("m.wmrt").manifest.spec.motion.types == ("delta", "delta", "position")
