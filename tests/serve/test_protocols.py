"""What a client sees on the wire."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from threading import Event

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from calib import CalibError
from calib.serve.listener import bound_socket
from calib.serve.settings import ServeSettings
from calib.serve.wire import from_json, from_msgpack, to_json, to_msgpack
from tests.conformance.reference import REFERENCE, read
from tests.serve.robots import Echo, RefusedError, Robot, get, image, request, serving

IMAGE, STATE = np.arange(12, dtype=np.uint8).reshape(2, 2, 3), np.array([0.5, -1])
ACTIONS = np.array([[1, 2], [3, 4]], np.float32)


@pytest.fixture
def recorded():
    if not REFERENCE.is_dir():
        pytest.skip("the reference data (../shared/reference) is not here")
    return read(REFERENCE / "deployment/data/wire_examples.json")


class Fixed(Echo):
    def act_on(self, observations, noises):
        (self.seen,) = observations
        return [ACTIONS]

    def saw_the_recorded_request(self):
        same = np.array_equal(self.seen.images["top"], [IMAGE])
        return same and np.array_equal(self.seen.state, STATE) and self.seen.task == "pick"


def test_openpis_recorded_bytes(recorded):
    asked, answered = (bytes.fromhex(recorded[f"openpi_{k}"]["hex"]) for k in ("request", "reply"))
    sent = {"observation/image": IMAGE, "observation/state": STATE}
    sent |= {"observation/gripper_position": np.float32(0.25), "prompt": "pick"}
    assert to_msgpack(sent) == asked and from_msgpack(asked)["observation/gripper_position"] == 0.25
    assert to_msgpack({"actions": ACTIONS, "server_timing": {"infer_ms": 1.5}}) == answered
    with serving("openpi", policy := Fixed(), metadata={"reset_pose": [0, 1.5]}) as connect:
        robot = connect()
        first, second = robot.send(asked), from_msgpack(robot.send(asked))
    assert policy.saw_the_recorded_request() and robot.metadata["reset_pose"] == [0, 1.5]
    assert first[1:].startswith(answered[1:-8])  # All but the number of keys, and the time.
    assert second["server_timing"].keys() == {"infer_ms", "prev_total_ms"}
    assert second["policy_timing"].keys() == {"infer_ms"}


def test_openvlas_recorded_bytes(recorded):
    asked, answered = recorded["openvla_request"]["body"], recorded["oft_reply"]["body"]
    assert to_json({"image": IMAGE, "state": STATE, "instruction": "pick"}) == asked
    as_oft = asked.replace('"image"', '"full_image"')
    with serving("openvla", policy := Fixed()) as connect:
        robot = connect()
        assert robot.send(as_oft).decode() == answered and policy.saw_the_recorded_request()
        assert json.loads(robot.send(json.dumps({"encoded": as_oft}))) == answered
        assert json.loads(robot.send(asked)) == json.loads(answered)[0]


def test_json_as_an_editor_saves_it():
    text = json.dumps({"instruction": "öffne", "state": [1, 2]}, indent=2, ensure_ascii=False)
    assert from_json(text.replace("\n", "\r\n").encode("utf-8-sig")) == json.loads(text)


def test_each_of_several_clients_gets_its_own_answers(protocol):
    def converse(number):
        robot = connect()
        return [robot.ask(number, (step, 0.0), "x" * number) for step in range(10)]

    with serving(protocol) as connect, ThreadPoolExecutor(8) as pool:
        answers = np.array(list(pool.map(converse, range(1, 9))))
    expected = [[[number, step, number] for step in range(10)] for number in range(1, 9)]
    assert np.array_equal(answers[:, :, 0, :3], expected)
    noises = answers[:, :, 0, 3]
    assert len(set(noises[0])) == 10 and (protocol == "openvla" or (noises == noises[0]).all())
    assert connect.service.figures()["requests"] == 80


def test_a_client_may_bring_its_noise_and_get_fewer_actions(protocol):
    noise = np.arange(12.0).reshape(3, 4)
    with serving(protocol, actions_per_chunk=2) as connect:
        assert connect().infer(request(protocol) | {"noise": noise})[:, 3].tolist() == [0, 4]


def test_it_is_alive_while_it_computes_and_finishes_before_it_stops(protocol):
    computing, released = Event(), Event()
    slow = Echo(lambda: (computing.set(), released.wait(60)))
    with ThreadPoolExecutor() as pool, ExitStack() as server:
        connect = server.enter_context(serving(protocol, slow, key="secret"))
        robot = connect()
        answer = pool.submit(robot.ask)
        assert computing.wait(60) and get(connect.port, "/healthz") == (200, b"OK\n")
        assert protocol == "openvla" or robot.link.ping().wait(60)
        stopped = pool.submit(server.close)
        time.sleep(0.1)
        assert not stopped.done()
        released.set()
        assert answer.result()[0, 0] == 7 and stopped.result() is None
    with pytest.raises(ConnectionRefusedError):
        get(connect.port, "/healthz")


@pytest.mark.parametrize("key", [None, "", "secre", "secrets", "SECRET", "sécret"])
def test_a_wrong_key_is_refused(protocol, key):
    with serving(protocol, key="secret") as connect:
        with pytest.raises((InvalidStatus, RefusedError), match="401"):
            connect(key).ask(side=700)
        assert connect().ask()[0, 0] == 7
    assert connect.service.figures() | {"latency_ms": 0} == {
        "requests": 1,
        "refused": 1,
        "latency_ms": 0,
    }


@pytest.mark.parametrize("side", [200, 2000])
def test_a_large_message_is_refused(protocol, side):
    with serving(protocol, max_message_mb=0.1) as connect:
        with pytest.raises((ConnectionClosed, RefusedError), match=r"413 .*mb=0\.1|1009"):
            connect().ask(side=side)
        assert connect().ask(side=100)[0, 0] == 7
    assert connect.service.figures()["refused"] == 1


def test_two_full_size_frames_fit_by_default(protocol):
    with serving(protocol) as connect:
        assert connect().infer(request(protocol, side=1440) | {"other": image(0, 1440)})[0, 0] == 7


def test_clients_are_limited_and_a_place_is_freed(protocol):
    with serving(protocol, max_clients=1) as connect:
        (first := connect()).ask()
        with pytest.raises((InvalidStatus, RefusedError), match="503"):
            connect().ask()
        assert get(connect.port, "/healthz")[0] == 200 and first.ask()[0, 0] == 7
        first.close()
        answer, deadline = None, time.monotonic() + 10  # Before the server would give up by itself.
        while answer is None and time.monotonic() < deadline:
            time.sleep(0.05)
            with suppress(InvalidStatus, RefusedError):  # Until the server notices the parting.
                answer = connect().ask()
        assert answer[0, 0] == 7


def test_silent_connections_are_limited_and_do_not_hold_up_the_end(protocol, monkeypatch):
    monkeypatch.setattr("calib.serve.listener._SPARE_CONNECTIONS", 1)
    monkeypatch.setattr("calib.serve.listener._PARTING_SECONDS", 0.1)
    with ExitStack() as sockets:
        with serving(protocol, max_clients=1) as connect:
            address = "127.0.0.1", connect.port
            held = [sockets.enter_context(socket.create_connection(address, 5)) for _ in range(3)]
            assert held[2].recv(1) == b""
        assert held[0].recv(1) == b""


def test_a_bound_port_takes_no_connection_yet_and_a_taken_one_is_explained():
    with bound_socket(ServeSettings(port=0), None) as bound:
        host, port = bound.getsockname()
        assert host == "127.0.0.1"
        with pytest.raises(ConnectionRefusedError):
            get(port, "/healthz")
        bound.listen()
        with pytest.raises(CalibError, match=f"port={port}: .*in use"):
            bound_socket(ServeSettings(port=port), None).__enter__()
    with pytest.raises(CalibError, match=r"host=127\.\.0\.1 "):
        bound_socket(ServeSettings(host="127..0.1"), None).__enter__()


def test_requests_that_are_sent_ahead_are_answered_in_order_and_the_end_is_announced():
    with ExitStack() as sockets:
        with serving("openpi") as connect:
            robot = Robot("openpi", connect.port)
            sockets.callback(robot.close)
            for level in range(5):
                robot.link.send(to_msgpack(request("openpi", level)))
            replies = [from_msgpack(robot.link.recv(60)) for _ in range(5)]
        assert [reply["actions"][0, 0] for reply in replies] == list(range(5))
        with pytest.raises(ConnectionClosed, match="1001"):
            robot.link.recv(60)


def test_a_body_is_asked_for_and_a_client_that_stalls_loses_its_place(monkeypatch):
    monkeypatch.setattr("calib.serve.protocols.SILENCE_SECONDS", 0.1)
    head = b"POST /act HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\n"
    with serving("openvla", max_clients=1) as connect:
        with socket.create_connection(("127.0.0.1", connect.port), 60) as stalled:
            stalled.sendall(head + b"Content-Length: 9\r\n\r\n{")
            assert stalled.makefile("rb").read().startswith(b"HTTP/1.1 100 Continue")
        assert connect().ask()[0, 0] == 7


@pytest.mark.parametrize(
    "prompt",
    [np.array("wave"), np.array(["wave"], ">U9"), np.array(b"wave"), np.str_("wave")],
    ids=range(4),
)
def test_text_and_numbers_may_come_in_numpys_types(protocol, prompt):
    asked = request(protocol, prompt=prompt)
    asked[list(asked)[1]] = [np.array(1, np.int16), np.float32(2)]
    with serving(protocol) as connect:
        assert connect().infer(asked)[0, :3].tolist() == [7, 3, 4]


def test_a_key_that_is_not_used_cannot_fail_a_request(protocol):
    unused = {
        "names": np.array(["elbow", "wrist"]),
        "stamp": np.array("2020-01-01", "M8[s]"),
        "spectrum": np.zeros(2, "c8"),
        "by_number": {1: np.nan},
        "depth": [[0.5] * 320] * 240,
        "broken": {"__numpy__": "?", "dtype": "<f4", "shape": [1]},
        "task": 3,
        "noise": "none",
        "unnorm_key": 5,
    }
    if protocol == "openpi":
        unused |= {"foreign": {b"nd": True}, "day": np.timedelta64(1, "ns"), 5: b"\xff"}
    policy = Fixed()
    policy.processor.noise_shape = None
    with serving(protocol, policy, prompt="wave") as connect:
        assert np.array_equal(connect().infer(request(protocol, prompt=None) | unused), ACTIONS)
