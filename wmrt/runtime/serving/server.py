"""The WebSocket server. Each connection is one robot, with a controller of its own."""

import asyncio
import hmac
import ipaddress
import logging
import math
import signal
from collections.abc import AsyncGenerator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from websockets.asyncio.server import ServerConnection
from websockets.asyncio.server import serve as listen
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from wmrt import __version__
from wmrt.errors import Error, first_line
from wmrt.runtime.control.config import check_can_hold, check_verdict
from wmrt.runtime.control.controller import Controller
from wmrt.runtime.planner import Planner
from wmrt.runtime.serving.protocol import pack_message
from wmrt.runtime.serving.requests import RequestParser
from wmrt.runtime.serving.session import Frame, Session, process_batch

MAX_MESSAGE_BYTES = 32 << 20
MIN_KEY_LENGTH = 16
HANDSHAKE_TIMEOUT_SECONDS = 10.0
CLOSE_TIMEOUT_SECONDS = 2.0

_library_log = logging.Logger("websockets", logging.CRITICAL)  # it logs a traceback for each broken client


@dataclass(frozen=True)
class ServerConfig:
    """The options of `wmrt serve`."""

    host: str = "127.0.0.1"
    port: int = 8000
    key: str | None = field(default=None, repr=False)
    max_connections: int = 64
    timeout_seconds: float = 60.0  # for a client to answer a ping or to take a reply
    key_map: Mapping[str, str] = field(default_factory=dict)  # from input names to the keys of requests
    allow_failed_verdict: bool = False

    def __post_init__(self) -> None:
        key = self.key
        if key is not None and (len(key) < MIN_KEY_LENGTH or not (key.isascii() and key.isprintable())):
            raise Error(f"A key needs {MIN_KEY_LENGTH} or more printable ASCII characters.")
        if not (key or _is_loopback(self.host)):
            address = self.host or "that address"
            raise Error(f"Other machines could reach {address}, so it needs a key: set WMRT_KEY.")
        if not 0 < self.timeout_seconds < math.inf:
            raise Error(f"--timeout must be a positive number of seconds; got {self.timeout_seconds}.")


class Server:
    def __init__(self, planner: Planner, config: ServerConfig) -> None:
        if not config.allow_failed_verdict:
            check_verdict(planner.bundle, "--allow-failed-verdict")
        if planner.spec.motion:
            check_can_hold(planner.bundle, "wmrt serve")
        self._planner = planner
        self._config = config
        self._parser = RequestParser(planner.bundle, config.key_map)
        controller = Controller(planner)
        controller.prepare()
        self._scheduler = controller.scheduler  # it plans for the robots of every session
        self._chunk_length = controller.chunk_length
        self._connections: set[ServerConnection] = set()
        self._requests: asyncio.Queue[tuple[Session, Frame, asyncio.Future[Frame]]] = asyncio.Queue()

    def get_metadata(self) -> dict[str, Any]:
        spec = self._planner.spec
        return {
            "server": f"wmrt {__version__}",
            "model": self._planner.bundle.identity,
            "cameras": list(spec.cameras),
            "sensors": {vector.name: vector.dim for vector in spec.vectors},
            "image_size": spec.architecture.image_size,
            "action_dim": spec.actions.dim,
            "chunk_length": self._chunk_length,
            "fps": spec.fps,
        }

    @asynccontextmanager
    async def listen(self) -> AsyncGenerator[int]:
        """Serve during the block, and yield the port. At its end, requests in progress are finished."""
        config = self._config
        try:
            server = await listen(
                self._handle_connection,
                config.host,
                config.port,
                process_request=self._authorize_request,
                compression=None,
                max_size=MAX_MESSAGE_BYTES,
                max_queue=1,
                server_header=None,
                open_timeout=min(config.timeout_seconds, HANDSHAKE_TIMEOUT_SECONDS),
                ping_interval=min(config.timeout_seconds, HANDSHAKE_TIMEOUT_SECONDS),
                ping_timeout=config.timeout_seconds,
                close_timeout=CLOSE_TIMEOUT_SECONDS,
                logger=_library_log,
            )
        except (OSError, OverflowError) as error:
            raise Error(
                f"Cannot listen on {config.host} at port {config.port}: {first_line(error)}"
            ) from error
        processing = asyncio.create_task(self._process_requests())
        try:
            async with server:
                yield next(iter(server.sockets)).getsockname()[1]
        finally:
            processing.cancel()

    def _authorize_request(self, connection: ServerConnection, request: Request) -> Response | None:
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        if "Origin" in request.headers:  # browsers always send it, and robots do not
            return connection.respond(HTTPStatus.FORBIDDEN, "Web pages may not connect.\n")
        key = self._config.key
        authorization = "".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if key and not hmac.compare_digest(authorization, f"Api-Key {key}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "The key is missing or wrong.\n")
        self._connections = {other for other in self._connections if not other.transport.is_closing()}
        if len(self._connections) >= self._config.max_connections:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "There are too many connections.\n")
        self._connections.add(connection)
        return None

    async def _handle_connection(self, connection: ServerConnection) -> None:
        session = Session(Controller(self._planner), self._parser)
        try:
            await connection.send(pack_message(self.get_metadata()))
            async for frame in connection:
                future: asyncio.Future[Frame] = asyncio.get_running_loop().create_future()
                self._requests.put_nowait((session, frame, future))
                reply = await future
                async with asyncio.timeout(self._config.timeout_seconds):
                    await connection.send(reply)
                if isinstance(reply, str):  # the request may have been applied in part
                    await connection.close(CloseCode.POLICY_VIOLATION, "The request was refused.")
                    return
        except (ConnectionClosed, TimeoutError):
            connection.transport.abort()

    async def _process_requests(self) -> None:
        """The requests that arrive while one batch is planned form the next."""
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(1, "wmrt-server") as worker:
            while True:
                batch = [await self._requests.get()]
                batch += [self._requests.get_nowait() for _ in range(self._requests.qsize())]
                requests = [(session, frame) for session, frame, _ in batch]
                replies = await loop.run_in_executor(worker, process_batch, self._scheduler, requests)
                for (_, _, future), reply in zip(batch, replies, strict=True):
                    future.set_result(reply)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def serve(planner: Planner, config: ServerConfig, on_ready: Callable[[int], None]) -> None:
    """Serve until SIGTERM or Ctrl-C. `on_ready` is called with the port."""

    async def run_server() -> None:
        shutdown = asyncio.Event()
        loop = asyncio.get_running_loop()
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, lambda *_: loop.call_soon_threadsafe(shutdown.set))
        async with Server(planner, config).listen() as port:
            on_ready(port)
            await shutdown.wait()

    asyncio.run(run_server())
