"""`wmrt serve` on the loopback interface, with a client that is written from openpi's protocol."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection

import msgpack
import numpy as np
import pytest
from websockets.asyncio.client import connect as connect_async
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.commands import wmrt
from tests.runtime.robots import bundle, largest_jump, observe
from wmrt import Controller, Error, Planner
from wmrt.runtime.serving.server import MAX_MESSAGE_BYTES, Server, ServerConfig

KEY = "a key of enough letters"
OBS, GOAL = observe([20, -10, 120]), observe([-30, 30, 120])


def tagged(array):
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


@contextmanager
def client(port, key=KEY, **options):
    headers = {"Authorization": f"Api-Key {key}"} if key else None
    with connect(f"ws://127.0.0.1:{port}", additional_headers=headers, proxy=None, **options) as connection:
        assert msgpack.unpackb(connection.recv())["sensors"] == {"place": 3}
        yield connection


def ask(connection, request):
    connection.send(msgpack.packb(request, default=tagged) if isinstance(request, dict) else request)
    if isinstance(reply := connection.recv(), str):
        return reply
    reply = msgpack.unpackb(reply)
    actions = reply["actions"]
    return np.frombuffer(actions[b"data"], actions[b"dtype"]).reshape(actions[b"shape"]), reply["status"]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    bundle("targets").save(path := tmp_path_factory.mktemp("served") / "model.wmrt")
    return path


@pytest.fixture(scope="module")
def port(engine):
    command = [
        sys.executable,
        "-m",
        "wmrt",
        "serve",
        f"--engine={engine}",
        "--backend=cpu",
        "--port=0",
        "--json",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*command, "--max-connections=6"], env=os.environ | {"WMRT_KEY": KEY}, **pipes
    ) as server:
        try:
            yield (bound := json.loads(server.stdout.readline())["port"])
            with client(bound) as connection:
                server.send_signal(signal.SIGTERM)
                with pytest.raises(ConnectionClosed, match="going away"):
                    connection.recv(10)
            assert server.wait(10) == 0 and server.stderr.read() == ""
        finally:
            server.kill()


def test_clients_at_once_each_get_the_actions_of_a_local_controller(port, engine):
    places = np.random.default_rng(0).uniform([-30, -30, 110], [30, 30, 130], (4, 8, 3))

    def remote(own):
        with client(port) as connection:
            return [ask(connection, observe(place) | {"goal": GOAL})[0] for place in own]

    with ThreadPoolExecutor(4) as pool:
        served = list(pool.map(remote, places))
    planner = Planner.load(engine, backend="cpu")
    for own, chunks in zip(places, served, strict=True):
        controller = Controller(planner)
        controller.reset(GOAL)
        assert np.array_equal(chunks, [controller.predict_action_chunk(observe(place)) for place in own])


def test_a_reply_says_the_status_and_a_request_may_reset_or_change_the_goal(port):
    with client(port) as connection:
        first, status = ask(connection, OBS | {"goal": GOAL})
        assert status == "moving" and ask(connection, OBS | {"pixels": 0 * OBS["pixels"]})[1] == "unfamiliar"
        actions, status = ask(connection, OBS | {"reset": True})
        assert status == "moving" and (abs(actions[0] - first[-1]) <= largest_jump("targets")).all()
        actions, status = ask(connection, OBS | {"goal": {"place": OBS["place"]}, "executed": OBS["place"]})
        assert status == "arrived" and (actions == OBS["place"]).all()


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (b"\xc1", "malformed"),
        ("text", "binary frame"),
        (msgpack.packb([1]), "must be a dictionary"),
        (OBS, "must hold a `goal`"),
        ({"goal": GOAL}, "obs has no 'pixels'"),
        (OBS | {"goal": GOAL, "place": np.array([None] * 3)}, "plain numbers"),
        (OBS | {"goal": GOAL, "place": tagged(np.zeros(3)) | {b"shape": [2**40]}}, "malformed"),
        (OBS | {"goal": GOAL, "place": [[]] * 2000}, "at most 1024 lists"),
        ({name: each[None] for name, each in OBS.items()} | {"goal": GOAL}, "no batch"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_request_is_told_why_and_harms_no_other(port, request_, cause):
    with client(port) as other, client(port) as bad:
        ask(other, OBS | {"goal": GOAL})
        assert cause in ask(bad, request_)
        assert ask(other, OBS)[0].shape == (5, 3)


def test_an_oversized_a_vanished_and_a_silent_client_harm_no_other(port):
    with client(port) as other, client(port), client(port) as large, client(port) as gone:
        gone.send(msgpack.packb(OBS | {"goal": GOAL}, default=tagged))
        gone.socket.close()
        with pytest.raises(ConnectionClosed):
            ask(large, bytes(MAX_MESSAGE_BYTES + 1))
        assert ask(other, OBS | {"goal": GOAL})[0].shape == (5, 3)


@pytest.mark.parametrize(
    ("options", "status"),
    [({"key": None}, 401), ({"key": KEY[:-1]}, 401), ({"origin": "http://127.0.0.1"}, 403)],
)
def test_a_wrong_key_and_a_web_page_are_refused(port, options, status):
    with pytest.raises(InvalidStatus, match=str(status)), client(port, **options):
        pass


def test_connections_are_bounded_and_health_still_answers(port):
    def nested(count):
        with client(port):
            if count > 1:
                return nested(count - 1)
            (health := HTTPConnection("127.0.0.1", port)).request("GET", "/healthz")
            return health.getresponse().status

    assert nested(5) == 200
    with pytest.raises(InvalidStatus, match="503"):
        nested(7)


def test_another_address_needs_a_key_and_a_key_its_length(engine, monkeypatch):
    monkeypatch.setattr("wmrt.runtime.serving.server.listen", lambda *_, **__: pytest.fail("it listened"))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.delenv("WMRT_KEY", raising=False)
    for host in ("0.0.0.0", "::", ""):
        with pytest.raises(Error, match="needs a key"):
            wmrt("serve", f"--engine={engine}", "--backend=cpu", f"--host={host}")
    monkeypatch.setenv("WMRT_KEY", "short")
    with pytest.raises(Error, match="16 or more"):
        wmrt("serve", f"--engine={engine}", "--backend=cpu")


def test_a_client_that_stalls_harms_no_other_and_loses_its_place(engine):
    config = ServerConfig(port=0, max_connections=2, timeout_seconds=0.5)
    server = Server(Planner.load(engine, backend="cpu"), config)
    request = OBS | {"goal": GOAL}

    def served(port):
        with client(port, None) as connection:
            return ask(connection, request)[1]

    async def main():
        async with server.listen() as port:
            stalled = await connect_async(f"ws://127.0.0.1:{port}", proxy=None, ping_interval=None)
            stalled.transport.write(b"\x82\xfe\x40\x00mask and half a message")
            stalled.transport.pause_reading()
            (held,) = server._connections
            status = await asyncio.to_thread(served, port)
            await asyncio.wait_for(held.wait_closed(), 20)
            stalled.transport.abort()
            return status

    assert asyncio.run(main()) == "moving"
