"""Clients of both protocols, and a policy whose answer shows what it was given."""

from contextlib import closing, contextmanager
from http.client import HTTPConnection

import numpy as np
from websockets.sync.client import connect

from calib.contracts.processor import Processor
from calib.serve.listener import bound_socket, listening
from calib.serve.server import prepared
from calib.serve.service import Service
from calib.serve.settings import ServeSettings
from calib.serve.wire import from_json, from_msgpack, to_json, to_msgpack

PROTOCOLS = ("openpi", "openvla")
_KEYS = {
    "openpi": ("observation/image", "observation/state", "prompt"),
    "openvla": ("full_image", "state", "instruction"),
}


class Demands(Processor):
    chunk, action_width, noise_shape = 3, 4, (3, 4)

    def __init__(self, cameras=("top",), state_width=2, **attributes):
        self.cameras, self.state_width = cameras, state_width
        vars(self).update(attributes)

    def rows(self, task, state, sizes):
        return {"segments": np.zeros(1), "state": state, "task": task}


class Echo:
    """Each action is the first image's level, the state's sum, the prompt's length and noise."""

    def __init__(self, during=lambda: None):
        self.processor, self.during = Demands(), during

    def act_on(self, observations, noises):
        inputs = self.processor.inputs(*observations, *noises)
        self.during()
        sample = inputs.sample
        row = [inputs.pictures[0].mean(), sample["state"].sum(dtype=float), len(sample["task"])]
        with np.errstate(over="ignore"):
            return [np.array([[*row, noise] for noise in sample["noise"][:, 0]], np.float32)]


def image(level, side=8):
    return np.full((side, side, 3), level, np.uint8)


def request(protocol, level=7, state=(1.0, 2.0), prompt="wave", side=8):
    values = image(level, side), np.array(state), prompt
    return dict(zip(_KEYS[protocol], values, strict=True))


def encoded(protocol, message):
    return to_msgpack(message) if protocol == "openpi" else to_json(message).encode()


class RefusedError(Exception):
    pass


class Robot:
    def __init__(self, protocol, port, key=None):
        self.protocol, self.port = protocol, port
        self.headers = {} if key is None else {"Authorization": f"Api-Key {key}"}
        if protocol == "openpi":
            self.link = connect(
                f"ws://127.0.0.1:{port}", additional_headers=self.headers, proxy=None
            ).__enter__()
            self.metadata = from_msgpack(self.link.recv())
        else:
            self.link = HTTPConnection("127.0.0.1", port, timeout=60)

    def send(self, data):
        """The reply's bytes."""
        if self.protocol == "openpi":
            self.link.send(data)
            if isinstance(reply := self.link.recv(60), str):
                raise RefusedError(reply)
            return reply
        self.link.request("POST", "/act", data, self.headers)
        reply = self.link.getresponse()
        if reply.status != 200:
            raise RefusedError(f"{reply.status} {reply.read().decode()}")
        return reply.read()

    def infer(self, message, answer="actions"):
        reply = self.send(encoded(self.protocol, message))
        if self.protocol == "openpi":
            return from_msgpack(reply)[answer]
        return np.array(from_json(b'{"all": %b}' % reply)["all"])

    def ask(self, *values, **named):
        return self.infer(request(self.protocol, *values, **named))

    def close(self):
        self.link.close()


def get(port, path):
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as link:
        link.request("GET", path)
        reply = link.getresponse()
        return reply.status, reply.read()


@contextmanager
def listening_for_robots(service, key=None):
    """Gives a function that connects one more robot."""
    robots = []
    with bound_socket(service.settings, key) as bound, listening(service, bound, key):

        def robot(key=key):
            robots.append(Robot(service.settings.protocol, robot.port, key))
            return robots[-1]

        robot.port, robot.service = bound.getsockname()[1], service
        yield robot
    for one in robots:
        one.close()


def serving(protocol, policy=None, key=None, recorder=None, **keys):
    settings = ServeSettings.parse({"protocol": protocol, "port": 0, **keys})
    return listening_for_robots(Service(policy or Echo(), settings, recorder), key)


@contextmanager
def robot_of(checkpoint, model=None, **keys):
    """A client of a real policy, which is loaded as `calib serve` loads it."""
    model = {"plugin": "auto", "checkpoint": str(checkpoint), **(model or {})}
    settings = ServeSettings.parse({"model": model, "port": 0, "dtype": "float32", **keys})
    with prepared(settings) as service, listening_for_robots(service) as connect:
        yield connect()
