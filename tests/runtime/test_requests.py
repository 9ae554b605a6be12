"""What the server does with the requests of openpi's clients. No test here needs a socket."""

import msgpack
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from tests.commands import wmrt
from tests.models import MANY, images, tiny_bundle, tiny_checkpoint
from tests.runtime.robots import bundle, largest_jump, observe
from wmrt import CEM, Controller, Error, Planner, Writer
from wmrt.data import open_dataset
from wmrt.export import bundle_of
from wmrt.runtime.bundle import Verdict
from wmrt.runtime.serving.protocol import decode_value, pack_message
from wmrt.runtime.serving.requests import RequestParser
from wmrt.runtime.serving.server import Server, ServerConfig
from wmrt.runtime.serving.session import Session, process_batch

SOLVER = CEM(samples=8, iterations=1, elites=2)
OBSERVATION = observe([20, -10, 120])
GOAL = observe([-30, 30, 120])


class Client:
    """Sends requests straight to a session, as the server does for one connection."""

    def __init__(self, served_bundle=None, key_map=None, cost=None):
        planner = Planner(served_bundle or bundle("targets"), SOLVER, "cpu", 1, cost=cost)
        self.controller = Controller(planner)
        self.session = Session(self.controller, RequestParser(planner.bundle, key_map))

    def infer(self, request):
        frame = request if isinstance(request, bytes) else pack_message(request)
        (reply,) = process_batch(self.controller.scheduler, [(self.session, frame)])
        if isinstance(reply, str):
            raise Error(reply)
        reply = msgpack.unpackb(reply)
        return reply | {"actions": decode_value(reply["actions"], "actions")}


def add_letterbox(image, side):
    """Pad `image` to a square as openpi's `resize_with_pad` does."""
    canvas = np.zeros((side, side, 3), np.uint8)
    top = (side - image.shape[0]) // 2
    left = (side - image.shape[1]) // 2
    canvas[top : top + image.shape[0], left : left + image.shape[1]] = image
    return canvas


@pytest.mark.parametrize(
    ("history", "replan_every", "chunk_length"), [(3, 25, 5), (1, 25, 25), (1, 10, 5), (2, 7, 1), (3, 5, 5)]
)
def test_every_chunk_has_the_length_in_the_metadata_and_the_actions_of_act(
    history, replan_every, chunk_length
):
    served_bundle = tiny_bundle().with_control(history, replan_every)
    client = Client(served_bundle)
    planner = client.controller.planner
    assert Server(planner, ServerConfig()).get_metadata()["chunk_length"] == chunk_length
    frames = images(50)
    local = Controller(planner)
    local.reset(frames[-1])
    expected = np.reshape([local.act(frame) for frame in frames], (-1, chunk_length, 2))
    chunks = [
        client.infer({"pixels": frame, "goal": frames[-1]})["actions"] for frame in frames[::chunk_length]
    ]
    assert_array_equal(chunks, expected)


def test_after_a_client_homes_the_robot_in_silence_commands_start_from_its_joints():
    client = Client()
    client.infer(OBSERVATION | {"goal": GOAL})
    for joints in ([-40, 35, 120], [30, -30, 105]):
        actions = client.infer(observe(joints) | {"goal": GOAL})["actions"]
        assert (abs(np.diff([joints, *actions], axis=0)) <= largest_jump("targets") + 1e-3).all()


def test_entries_that_the_model_does_not_use_are_ignored():
    unused = {
        "prompt": np.array(["pick up the cube"]),
        "task": {b"__npgeneric__": True, b"data": "reach", b"dtype": "<U5"},
        "stamps": np.array(["2020-01-01"], "datetime64[s]"),
        "by_id": {1: 2.0},
        "extension": msgpack.ExtType(5, b"data"),
        "depth": np.zeros((2, 4, 4, 4), np.complex64),
    }
    expected = Client().infer(OBSERVATION | {"goal": GOAL})["actions"]
    assert_array_equal(Client().infer(OBSERVATION | unused | {"goal": GOAL | unused})["actions"], expected)


@pytest.mark.parametrize("style", ["aloha", "libero", "droid"])
def test_a_key_map_reads_the_requests_of_openpis_examples(style):
    front, wrist = images(2)
    joints = np.array([1.0, -2, 0.5])
    channel_first = {"cam_high": front.transpose(2, 0, 1), "cam_wrist": wrist.transpose(2, 0, 1)}
    request, key_map = {
        "aloha": (
            {"images": channel_first, "state": joints},
            {"front": "images/cam_high", "wrist": "images/cam_wrist", "joints": "state"},
        ),
        "libero": (
            {"observation/image": front, "observation/wrist_image": wrist, "observation/state": joints},
            {"front": "observation/image", "wrist": "observation/wrist_image", "joints": "observation/state"},
        ),
        "droid": (
            {"front": front, "wrist": wrist, "observation/arm": joints[:2], "observation/grip": joints[2:]},
            {"joints": "observation/arm+observation/grip"},
        ),
    }[style]
    plain = {"front": front, "wrist": wrist, "joints": joints}
    expected = Client(tiny_bundle(**MANY)).infer(plain | {"goal": plain})["actions"]
    for goal in (request, plain):
        assert_array_equal(
            Client(tiny_bundle(**MANY), key_map).infer(request | {"goal": goal})["actions"], expected
        )


def test_a_wrong_key_map_is_named():
    with pytest.raises(Error, match="inputs are: pixels, place"):
        Client(key_map={"camera": "image"})
    with pytest.raises(Error, match="no 'images/front', which the key map gives for 'pixels'"):
        Client(key_map={"pixels": "images/front"}).infer({"place": [0, 0, 120], "goal": GOAL})
    with pytest.raises(Error, match="INPUT=KEY"):
        wmrt("serve", "--key-map=pixels")


@pytest.mark.parametrize("size", [(64, 48), (64, 35), (41, 64)])
def test_a_letterboxed_frame_gives_the_actions_of_the_frame_itself(size):
    def create_request(transform):
        observation, goal = (
            each | {"pixels": transform(np.array(Image.fromarray(each["pixels"]).resize(size)))}
            for each in (OBSERVATION, GOAL)
        )
        return observation | {"goal": goal}

    expected = Client().infer(create_request(lambda image: image))
    reply = Client().infer(create_request(lambda image: add_letterbox(image, 64).transpose(2, 0, 1)))
    assert reply["status"] == expected["status"] == "moving"
    assert_array_equal(reply["actions"], expected["actions"])


def test_black_bars_stay_where_the_recordings_had_them(tmp_path):
    with Writer(tmp_path / "letterboxed.h5") as writer:
        for y in range(-20, 20, 8):
            joints = np.c_[np.linspace(-40, 40, 30), np.full(30, y)]
            frames = [add_letterbox(observe(row)["pixels"][4:12], 16) for row in joints]
            writer.add({"pixels": frames, "action": joints})
    dataset = open_dataset(tmp_path / "letterboxed.h5")
    parser = RequestParser(bundle_of(tiny_checkpoint(actions=dataset.action_space()), data=dataset))
    assert_array_equal(
        parser.parse_request(pack_message({"pixels": frames[9]})).observation["pixels"], frames[9]
    )


@pytest.mark.parametrize(
    "entries",
    [
        {"goal": np.zeros((64, 8, 8, 3), np.uint8)},
        {"goal": {"pixels": np.zeros((64, 8, 8, 3), np.uint8)}},
        {"goal": {"place": np.zeros((64, 3))}},
        {"goal": {"place": [[0, 0, 120]] * 64}},
        {"pixels": np.zeros((64, 8, 8, 3), np.uint8)},
        {"executed": np.zeros((64, 3))},
    ],
    ids=["image", "dictionary", "state", "list", "observation", "executed"],
)
def test_a_batch_is_refused_before_any_image_is_resized_or_encoded(entries, monkeypatch):
    client = Client()
    monkeypatch.setattr(Image, "fromarray", lambda *_: pytest.fail("an image was resized"))
    monkeypatch.setattr(client.controller.planner.executor, "run", lambda *_: pytest.fail("a network ran"))
    with pytest.raises(Error, match="no batch"):
        client.infer(OBSERVATION | {"pixels": np.zeros((8, 8, 3), np.uint8), "goal": GOAL} | entries)


def test_a_plan_that_fails_in_a_batch_fails_only_its_own_request():
    planner = Planner(bundle("targets"), SOLVER, "cpu", 1)
    bad_latent = planner.encode(observe([0, 30, 120]))

    def compute_cost(path, actions, goal):
        if np.isclose(goal, bad_latent, atol=1e-4).all(-1).any():
            raise RuntimeError("a secret")
        return np.square(path[:, -1] - goal).sum(-1)

    clients = [Client(cost=compute_cost) for _ in range(2)]
    frames = [pack_message(OBSERVATION | {"goal": goal}) for goal in (observe([0, 30, 120]), GOAL)]
    requests = [(client.session, frame) for client, frame in zip(clients, frames, strict=True)]
    failure, reply = process_batch(clients[0].controller.scheduler, requests)
    assert failure == "The server could not answer this request."
    assert msgpack.unpackb(reply)["status"] == "moving"


def test_serve_refuses_a_failed_verdict_unless_it_is_allowed_and_takes_its_options(tmp_path, monkeypatch):
    listen_options = {}

    def refuse_to_listen(*_, **options):
        listen_options.update(options)
        raise OSError("this test opens no socket")

    monkeypatch.setattr("wmrt.runtime.serving.server.listen", refuse_to_listen)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    verdict = Verdict(passed=False, failed_checks=("It predicts",))
    bundle("targets").with_settings(SOLVER).changed(verdict=verdict).save(tmp_path / "model.wmrt")
    arguments = ["serve", f"--engine={tmp_path / 'model.wmrt'}", "--backend=cpu", "--timeout=90"]
    with pytest.raises(Error, match=r"verdict failed \(It predicts\).*--allow-failed-verdict"):
        wmrt(*arguments)
    with pytest.raises(Error, match="opens no socket"):
        wmrt(*arguments, "--allow-failed-verdict", "--key-map=pixels=image", "--key-map=place=state")
    assert listen_options["ping_timeout"] == 90


@pytest.mark.parametrize("timeout", ["0", "-1", "nan", "inf"])
def test_a_timeout_must_be_positive_and_finite(timeout):
    with pytest.raises(Error, match="--timeout must be a positive number"):
        wmrt("serve", f"--timeout={timeout}")
