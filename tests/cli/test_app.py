"""What all commands share."""

import os

from tests.commands import python, refusal, succeeds, wmrt
from wmrt import __version__
from wmrt.cli.plan import SHIPPED


def test_help_imports_no_heavy_library():
    process = python("-X", "importtime", "-m", "wmrt", "--help")
    assert "demo" in succeeds(process)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported and not imported & {"numpy", "pydantic", "torch", "rich.console", "PIL"}


def test_the_version_is_shown():
    assert wmrt("--version") == f"wmrt {__version__}\n"


def test_a_mistake_gives_one_line_on_stderr(tmp_path):
    process = python("-m", "wmrt", "plan", "--engine", "none.wmrt", "--json", cwd=tmp_path)
    assert refusal(process) == "Error: No bundle at none.wmrt: no such file." == process.stderr.strip()


def test_a_console_that_lacks_unicode_still_gets_the_result():
    process = python("-m", "wmrt", "inspect", SHIPPED, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert "tworoom" in succeeds(process)
