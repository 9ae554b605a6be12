"""The `wmrt` command. Each command parses, calls the library and prints.

Commands import the library inside their bodies, so that `wmrt --help` starts at once.
"""

import io
import logging
import os
import sys

from wmrt import signals
from wmrt.cli.app import app
from wmrt.errors import Error


def main() -> None:
    # torch's threads spin for milliseconds as they wait for each other. On a busy machine, that keeps the
    # one that they wait for off its core. OpenMP reads this when torch is imported.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "300")
    notices = logging.getLogger("wmrt")
    notices.addHandler(logging.StreamHandler())
    notices.setLevel(logging.INFO)
    notices.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):  # a result is never lost to a console's narrow encoding
        sys.stdout.reconfigure(errors="replace")
    try:
        with signals.unwinding():
            app()
    except (Error, OSError) as error:
        sys.exit(f"Error: {error}")
    except ModuleNotFoundError as error:  # as in an installation for planning alone
        sys.exit(
            f"Error: This command needs {error.name}. Install wmrt with its dependencies: pip install wmrt"
        )
    except MemoryError:
        sys.exit("Error: Out of memory. Use fewer environments, samples or workers, or a smaller batch.")
