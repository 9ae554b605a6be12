"""`wmrt doctor`."""

import json
from importlib import metadata

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.models import tiny_bundle
from wmrt.cli.app import app
from wmrt.runtime.backends import BACKENDS
from wmrt.tools import doctor as machine


@pytest.fixture
def doctor(tmp_path):
    tiny_bundle().save(tmp_path / "model.wmrt")
    return lambda *more: CliRunner().invoke(app, ["doctor", "--engine", str(tmp_path / "model.wmrt"), *more])


def test_a_whole_installation_draws_and_plans(doctor):
    found = json.loads(doctor("--json").stdout)
    assert found["system"]["OpenGL"]["ok"]
    assert f"numpy {np.__version__}" in found["libraries"]["planning"]["detail"]
    assert found["backends"].keys() == BACKENDS.keys()
    assert found["backends"]["cpu"] == {"ok": True, "detail": "plans in fp32"}
    assert (found["default_backend"] == "cpu") == (not found["system"]["GPU"]["ok"])


def test_broken_gl_and_backends_are_reported_with_their_causes(doctor, monkeypatch):
    def broken(*arguments):
        raise OSError("libonnxruntime.so: cannot open")

    monkeypatch.setenv("MUJOCO_GL", "disable")
    monkeypatch.setattr("wmrt.runtime.executor.load", broken)
    run = doctor()
    assert run.exit_code == 1
    for words in ("libegl1", "libonnxruntime.so: cannot open", "cannot plan here"):
        assert words in run.stdout


def test_missing_and_clashing_libraries_come_with_a_cure(monkeypatch):
    def version(name):
        if name == "pymunk":
            raise metadata.PackageNotFoundError
        return "1.0"

    monkeypatch.setattr(metadata, "version", version)
    faults = {purpose: detail for purpose, (ok, detail) in machine.libraries().items() if not ok}
    assert faults.keys() == {"PushT", "planning", "TensorRT for RTX cards"}
    assert faults["PushT"].startswith("No pymunk: pip install 'wmrt[sim]'")
    assert "pip uninstall onnxruntime-gpu onnxruntime, then pip install onnxruntime-gpu" in faults["planning"]
