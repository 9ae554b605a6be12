"""Running the `wmrt` command, in this process or in another."""

import io
import json
import subprocess
import sys
from contextlib import redirect_stdout

from wmrt.cli.app import app


def wmrt(*arguments):
    """What the command prints. A user's mistake raises `wmrt.Error`."""
    with redirect_stdout(io.StringIO()) as printed:
        app(list(map(str, arguments)), standalone_mode=False)
    return printed.getvalue()


def wmrt_json(*arguments):
    return json.loads(wmrt(*arguments, "--json"))


def python(*arguments, executable=sys.executable, **options):
    command = [executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=False, **options)


def succeeds(process):
    """The output of a process that must have succeeded."""
    assert process.returncode == 0, process.stderr
    return process.stdout


def refusal(process):
    """The message of a process that must have failed in one line, with no traceback and no result."""
    assert process.returncode == 1 and not process.stdout and "Traceback" not in process.stderr, (
        process.stderr
    )
    message = process.stderr.splitlines()[-1]
    assert message.startswith("Error: ")
    return message
