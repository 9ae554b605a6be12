"""What wmrt asks pip for, against what users already have."""

import os
import re
import subprocess
import tomllib
from importlib import import_module

import pytest
from packaging.requirements import Requirement

from tests.docs.pages import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]


def allows(name, version, extra=None):
    listed = map(Requirement, PROJECT["optional-dependencies"][extra] if extra else PROJECT["dependencies"])
    return all([each.specifier.contains(version) for each in listed if each.name == name] or [False])


@pytest.mark.parametrize(
    ("torch", "bindings"), [("2.10.0", "12.9.4"), ("2.11.0+cu128", "12.9.4"), ("2.14.1", "13.0.3")]
)
def test_a_cuda_12_or_13_torch_and_the_bindings_that_it_pins_are_allowed(torch, bindings):
    assert allows("torch", torch) and allows("cuda-bindings", bindings)


def test_jetpacks_tensorrt_is_allowed_and_a_later_stable_worldmodel_is_not():
    assert allows("tensorrt", "10.16.0.72", "tensorrt")
    assert allows("stable-worldmodel", "0.1.1") and not allows("stable-worldmodel", "0.2")


def test_each_stage_of_the_gpu_script_runs_whatever_the_others_did(tmp_path):
    """Its "Python" here fails the tests, and hangs in the benchmark after a first row."""
    (python := tmp_path / "python").write_text(
        '#!/bin/sh\ncase "$*" in *"m pytest"*) exit 1;; *bench.plan*) echo row; exec sleep 9;; esac\n'
    )
    python.chmod(0o755)
    (script := tmp_path / "bench/gpu.sh").parent.mkdir()
    script.write_text(re.sub(r"plan=\(\d+", "plan=(1", (ROOT / "bench/gpu.sh").read_text("utf-8")))
    run = subprocess.run(["bash", script], env=os.environ | {"PYTHON": str(python), "OUT": str(tmp_path)})
    verdicts = re.findall(r"(\w+): (.*) after", (tmp_path / "summary.txt").read_text())[:4]
    assert verdicts == [
        ("parity", "FAILED"),
        ("plan", "ran out of time"),
        ("sanitizer", "FAILED"),
        ("training", "finished"),
    ]
    assert run.returncode == 1 and (tmp_path / "plan.log").read_text() == "row\n"


@pytest.mark.parametrize("script", sorted(path.stem for path in ROOT.glob("bench/*.py")))
def test_every_benchmark_imports(script):
    assert import_module(f"bench.{script}").__doc__
