"""Whatever a client sends gets an answer or a plain message, and the next request is answered."""

import json
import pickle
import socket
from contextlib import suppress

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.serve.robots import PROTOCOLS, Echo, RefusedError, encoded, request, serving

_scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text()
_values = st.recursive(
    _scalars, lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=6
)
_arrays = st.builds(
    lambda shape, dtype, fill: np.full(shape, fill).astype(dtype),
    st.lists(st.integers(0, 4), max_size=5),
    st.sampled_from(["?", "u1", "i8", ">f4", "f2", "f8", "c8", "U2", "M8[s]", "O"]),
    st.sampled_from([0, 1, -1, 300]),
)
_edits = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4)), min_size=1)


@pytest.fixture(scope="module", params=PROTOCOLS)
def robot(request):
    with serving(request.param) as connect:
        yield connect()


def survives(robot, data):
    """The refusal, if there is one."""
    message = None
    try:
        robot.send(data)
    except RefusedError as error:
        message = str(error)
        assert "Traceback" not in message and "policy failed" not in message and len(message) < 2000
    assert robot.ask()[0, :3].tolist() == [7, 3, 4]
    return message


@given(data=st.binary())
def test_any_bytes(robot, data):
    assert survives(robot, data)


@settings(max_examples=100)
@given(edits=_edits)
def test_damaged_bytes(robot, edits):
    data = encoded(robot.protocol, request(robot.protocol, side=2))
    for place, removed, inserted in edits:
        start = int(place * len(data))
        data = data[:start] + inserted + data[start + removed :]
    survives(robot, data)


@settings(max_examples=100)
@given(slot=st.integers(0, 4), value=_values | _arrays)
def test_any_value_under_any_key(robot, slot, value):
    good = request(robot.protocol)
    survives(robot, encoded(robot.protocol, good | {[*good, "noise", "images"][slot]: value}))


def with_array(protocol, **fields):
    """A request whose state is an array with these fields."""
    fields = {"data": bytes(16), "dtype": "<f8", "shape": [2]} | fields
    if protocol == "openpi":
        array = {b"__ndarray__": True} | {name.encode(): v for name, v in fields.items()}
    else:
        data = fields.pop("data")
        array = {"__numpy__": "A" * 22 + "==" if data == bytes(16) else str(data), **fields}
    good = request(protocol)
    return encoded(protocol, good | {list(good)[1]: array})


@given(field=st.sampled_from(["data", "dtype", "shape"]), value=_values)
def test_any_field_of_an_array(robot, field, value):
    survives(robot, with_array(robot.protocol, **{field: value}))


@pytest.mark.parametrize("dtype", ["|O", "O", "object", "|V8", "<c8", "f4,f4", "<M8[s]"])
def test_only_numbers_are_decoded(robot, dtype):
    assert survives(robot, with_array(robot.protocol)) is None
    assert "Send only booleans, integers" in survives(
        robot, with_array(robot.protocol, dtype=dtype)
    )


def test_a_pickle_is_never_opened(robot, tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "opened").touch, ()

    data = pickle.dumps(Marker())
    as_msgpack_numpy = {"state": {b"nd": True, b"kind": b"O", b"type": "|O", b"data": data}}
    assert survives(robot, data) and survives(robot, msgpack.packb(as_msgpack_numpy))
    assert not (tmp_path / "opened").exists()


@pytest.mark.parametrize("nested", [[[]] * 20_000, [[[]] * 200] * 200], ids=range(2))
def test_a_message_cannot_grow_much_as_it_is_decoded(protocol, nested):
    with serving(protocol, max_message_mb=1) as connect:
        said = survives(connect(), encoded(protocol, {"a": nested}))
    assert "exceeds" in said or "separate values" in said


def test_deep_nesting(robot):
    assert survives(robot, b"[" * 10_000) and survives(robot, b"\x91" * 10_000)
    deep = b"\x82\xc4\x0b__ndarray__\xc3\xc4\x05dtype" + b"\x91" * 1000 + b"\x01"
    assert survives(robot, deep)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state": (1, 2, 3)}, "has shape [3], and this policy takes [2]"),
        ({"state": (1, np.nan)}, "NaN or infinite at [1]"),
        ({"state": [(1, 2)]}, "no batch axis"),
        ({"state": (3e38, 3e38)}, "answer is NaN or infinite"),
        ({"prompt": " "}, "no prompt"),
        ({"prompt": 5}, "Send text"),
        ({"prompt": np.array(["a", "b"])}, "holds 2 texts"),
        ({"prompt": np.array(b"\xff")}, "is not UTF-8"),
        ({"prompt": "a" * 20_000}, "the limit is"),
    ],
)
def test_the_message_names_the_cause(robot, changes, message):
    assert message in survives(robot, encoded(robot.protocol, request(robot.protocol, **changes)))


def test_text_that_is_no_request(robot):
    assert survives(robot, "hello")
    halved = json.dumps({"\ud83d": 1, "instruction": "\ud83d"})
    assert survives(robot, halved)


@pytest.mark.parametrize(
    "data",
    [
        b"\x16\x03\x01\x02\x00\x01\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: a\r\n\r\n",
        b"POST /act HTTP/1.1\r\n\r\n",
        b"POST /act HTTP/1.1\r\nContent-Length: -1\r\n\r\n",
        b"POST /act HTTP/1.1\r\nContent-Length: " + b"9" * 5000 + b"\r\n\r\n",
        b"POST /act HTTP/1.1\r\nContent-Length: " + b"0" * 5000 + b"\r\n\r\n",
        b"POST /act HTTP/1.1\r\nContent-Length: 100\r\n\r\n{",
        b"POST /act HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\n\r\n",
    ],
    ids=range(8),
)
def test_broken_http(robot, data, capfd):
    with socket.create_connection(("127.0.0.1", robot.port), 60) as raw, suppress(ConnectionError):
        raw.sendall(data)
        raw.shutdown(socket.SHUT_WR)
        assert not raw.makefile("rb").read().startswith(b"HTTP/1.1 2")
    assert robot.ask()[0, 0] == 7 and "Traceback" not in capfd.readouterr().err


def test_a_fault_in_the_policy_is_one_line_to_the_client(protocol):
    faults = [ZeroDivisionError("by zero\nin layer 3")]

    def fail_once():
        if faults:
            raise faults.pop()

    with serving(protocol, Echo(fail_once)) as connect:
        with pytest.raises(RefusedError, match=r"The policy failed on this request: by zero\.$"):
            (robot := connect()).ask()
        assert robot.ask()[0, 0] == 7
