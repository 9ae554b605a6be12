"""`wmrt doctor`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from wmrt.cli.options import Json
from wmrt.cli.output import emit, table
from wmrt.cli.plan import SHIPPED


def doctor(
    engine: Annotated[
        Path | None,
        Option(description="The bundle to try each backend on. Default: the one that comes with wmrt."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the driver, libraries, GL and backends, and what to install for each one that is missing."""
    from wmrt import __version__
    from wmrt.runtime.bundle import Bundle
    from wmrt.tools import doctor as checks

    backends = checks.backends(Bundle.load(engine or SHIPPED))
    groups = {"system": checks.system(), "libraries": checks.libraries(), "backends": backends}
    default = next((name for name, finding in backends.items() if finding.ok), None)
    result = {
        group: {name: finding._asdict() for name, finding in findings.items()}
        for group, findings in groups.items()
    }
    tables = (
        table(
            [group.title(), "", ""],
            ([name, "ok" if ok else "no", detail] for name, (ok, detail) in each.items()),
        )
        + "\n"
        for group, each in groups.items()
    )
    verdict = f"wmrt {__version__} " + (f"plans on {default}." if default else "cannot plan here.")
    emit({"wmrt": __version__, **result, "default_backend": default}, as_json, *tables, verdict)
    if default is None:
        raise Exit(1)
