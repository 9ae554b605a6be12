"""`wmrt serve`."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from wmrt.cli.options import Engine, Json, Runtime, Search
from wmrt.cli.output import emit
from wmrt.errors import Error


def serve(
    runtime: Runtime,
    search: Search,
    engine: Engine = Path("model.wmrt"),
    host: Annotated[
        str, Option(description="Any but a loopback address needs a key, in WMRT_KEY.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(ge=0, le=65535, description="0 takes a free one.")] = 8000,
    max_connections: Annotated[int, Option(ge=1, le=1024, description="Robots at a time.")] = 64,
    timeout: Annotated[
        float, Option(metavar="SECONDS", description="Drop a client that stalls this long.")
    ] = 60.0,
    key_map: Annotated[
        list[str] | None,
        Option(
            metavar="INPUT=KEY",
            description="An input's key in requests: a, a/b if nested, or a+b. Repeatable.",
        ),
    ] = None,
    allow_failed_verdict: Annotated[
        bool, Option("--allow-failed-verdict", description="Serve a bundle that failed its offline check.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Plan for robots on other machines, over openpi's policy protocol."""
    from wmrt.runtime.serving import server

    def print_address(bound_port: int) -> None:
        address = f"ws://[{host}]:{bound_port}" if ":" in host else f"ws://{host}:{bound_port}"
        emit({"address": address, "port": bound_port}, as_json, f"Serving {engine} at {address}")
        sys.stdout.flush()

    config = server.ServerConfig(
        host=host,
        port=port,
        key=os.environ.get("WMRT_KEY") or None,
        max_connections=max_connections,
        timeout_seconds=timeout,
        key_map=_parse_key_map(key_map or []),
        allow_failed_verdict=allow_failed_verdict,
    )
    server.serve(runtime.load(engine, search), config, print_address)


def _parse_key_map(entries: list[str]) -> dict[str, str]:
    key_map = {}
    for entry in entries:
        name, _, key = entry.partition("=")
        if not (name and key) or name in key_map:
            raise Error(f"--key-map takes INPUT=KEY, once for each input; got {entry!r}.")
        key_map[name] = key
    return key_map
