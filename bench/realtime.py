"""A controller against the clock, and the server against a local controller. Run nothing beside it.

    python -m bench.realtime ticks MODEL.wmrt     # a 30 Hz loop, also with a model of the published size
    python -m bench.realtime replan MODEL.wmrt    # one replan on one core, likewise
    python -m bench.realtime serve MODEL.wmrt     # needs openpi-client: pip install --no-deps openpi-client

MODEL is a fit of the arm's LeRobot folder: see bench/arm.py.
"""

import asyncio
import json
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from itertools import cycle, product

import numpy as np
import psutil
from websockets.asyncio.client import connect

import wmrt
from bench.arm import ARM, observe
from wmrt.images import resize
from wmrt.runtime.serving.protocol import pack_message

STATE, START, GOALS = "observation.state", np.zeros(3), np.array([[50.0, -40, 30], [-50, 40, -30]])


def look(joints, size=128):
    return {name: resize(each[0], size) for name, each in observe([joints]).items()} | {
        STATE: np.array(joints)
    }


def published_size(bundle):
    """Random weights, with the arm's prior. It never arrives, so it always plans."""
    from wmrt.export import bundle_of
    from wmrt.model.checkpoint import Checkpoint
    from wmrt.model.heads.module import heads_of
    from wmrt.model.lewm import LeWM
    from wmrt.model.randomise import randomise
    from wmrt.spec import Architecture

    spec = bundle.manifest.spec.model_copy(
        update={"architecture": Architecture(), "readout": None, "value": None}
    )
    spec = spec.model_copy(update={"familiar": spec.familiar.model_copy(update={"near": 0, "loose": 0})})
    arrays = {name: each for name, each in bundle.weights.items() if name.startswith(("prior.", "familiar."))}
    heads = {name: randomise(head, 0) for name, head in heads_of(spec).items()}
    model = Checkpoint(spec, randomise(LeWM.of(spec), 0).eval(), arrays=arrays, **heads)
    return bundle_of(model).with_control(replan_every=5)


def ticks(path, count=300):
    compact = wmrt.Planner.load(path)
    for name, planner in (("compact", compact), ("published", wmrt.Planner(published_size(compact.bundle)))):
        for background in (False, True):
            controller, simulator, joints = (
                wmrt.Controller(planner, background=background, allow_failed_verdict=True),
                ARM.simulator(),
                START,
            )
            controller.prepare()
            controller.reset(look(GOALS[0]))
            times, statuses = [], Counter()
            for tick in range(count if background else count // 3):
                began = time.perf_counter()
                if tick % 100 == 99:
                    controller.set_goal(look(GOALS[(tick // 100 + 1) % 2]))
                action = controller.act(look(joints))
                joints = simulator.step(action)[0]
                times.append(time.perf_counter() - began)
                statuses[controller.status] += 1
                time.sleep(max(0, 1 / 30 - times[-1]))
            late = int((np.array(times) > 1 / 30).sum())
            worst = 1000 * max(times)
            print(f"{name}, {background=}: {late} of {len(times)} late, worst {worst:.1f} ms, {statuses}")


def replan(path):
    """From the cameras' frames to the first action, for a goal within reach and for a far one."""
    compact = wmrt.Planner.load(path, threads=1)
    planners = {
        "compact": compact,
        "compact, with no value head in its cost": compact.with_cost("Goal()"),
        "published": wmrt.Planner(published_size(compact.bundle), threads=1),
    }
    for (name, planner), joints in product(planners.items(), (GOALS[0] - 12, GOALS[1])):
        controller, obs, goal, times = wmrt.Controller(planner), look(GOALS[0]), look(joints), []
        for _ in range(21):
            controller.reset(goal, simulated=True)
            times.append(timed(partial(controller.act, obs), 1))
        print(f"{name}: {1000 * np.median(times):.2f} ms, with {controller.steps_left:.0f} steps left")


@contextmanager
def server(path):
    options = ["--port=0", "--threads=1", "--allow-failed-verdict", "--json"]
    command = [sys.executable, "-m", "wmrt", "serve", "--engine", path, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline())["port"], psutil.Process(process.pid)
        finally:
            process.terminate()


def timed(call, count):
    times = []
    for _ in range(count):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return float(np.median(times))


async def crowd(port, clients, requests, first, later):
    async def one():
        async with connect(f"ws://127.0.0.1:{port}", compression=None, proxy=None) as connection:
            await connection.recv()
            for index in range(requests):
                await connection.send(later[index % 2] if index else first)
                assert isinstance(await connection.recv(), bytes)

    began = time.perf_counter()
    await asyncio.gather(*(one() for _ in range(clients)))
    return clients * requests / (time.perf_counter() - began)


def serve(path):
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    local, simulator = wmrt.Controller(wmrt.Planner.load(path, threads=1)), ARM.simulator()
    goal = look(GOALS[0], 64)
    joints = START
    same = True
    # A robot that always reported one pose would count as frozen, and would need no plans.
    observations = [look(START, 64), look(START + 3, 64)]

    with server(path) as (port, process):
        client = WebsocketClientPolicy("127.0.0.1", port)
        local.reset(goal)
        for _ in range(30):
            reply = client.infer((seen := look(joints, 64)) | {"goal": goal})
            same &= np.array_equal(reply["actions"], local.predict_action_chunk(seen))
            *_, (joints,) = (simulator.step(action) for action in reply["actions"])
        print(f"openpi-client: {reply['status']}, {abs(joints - GOALS[0]).max():.1f}° off; as local: {same}")

        client.infer(observations[1] | {"reset": True})
        local.reset(goal)
        poses = cycle(observations)
        calls = (lambda: local.predict_action_chunk(next(poses)), lambda: client.infer(next(poses)))
        turns = [[timed(call, 10) for call in calls] for _ in range(50)]
        near, far = np.median(turns, 0)  # in turns, since a machine's speed drifts
        print(f"A request: {1000 * near:.2f} ms here, {1000 * far:.2f} ms served")

        batches = [{name: np.stack([value] * 32) for name, value in obs.items()} for obs in observations]
        local.reset(goal)
        began = time.perf_counter()
        for index in range(50):
            local.predict_action_chunk(batches[index % 2])
        rate = 32 * 50 / (time.perf_counter() - began)
        messages = (pack_message(observations[0] | {"goal": goal}), list(map(pack_message, observations)))
        rates, memory = [], []
        for _ in range(12):
            rates.append(asyncio.run(crowd(port, 32, 50, *messages)))
            memory.append(process.memory_info().rss >> 20)
        print(f"32 robots: {rate:.0f} plans a second here, {np.median(rates):.0f} served")
        print(f"The server's memory after each 1,600 requests: {memory} MiB")


if __name__ == "__main__":
    {"ticks": ticks, "replan": replan, "serve": serve}[sys.argv[1]](sys.argv[2])
