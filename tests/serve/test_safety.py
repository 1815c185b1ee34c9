"""Who gets in. Other names appear only in headers: every connection is to loopback."""

import socket
from contextlib import closing, nullcontext
from http.client import HTTPConnection

import pytest
import requests

from calib import CalibError
from calib.cli.main import main
from calib.serve.listener import AccessControl, bound_socket
from calib.serve.recorder import Recorder
from calib.serve.settings import ServeSettings
from tests.serve.robots import encoded, request, serving

UPGRADE = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Version": "13"}
UPGRADE["Sec-WebSocket-Key"] = "A" * 22 + "=="


def is_served(protocol, port, **headers):
    """A browser sends `text/plain` to any address without asking the server first."""
    headers = {name: value.format(port=port) for name, value in headers.items()}
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as link:
        if protocol == "openpi":
            link.request("GET", "/", headers=UPGRADE | headers)
        else:
            body = encoded(protocol, request(protocol))
            link.request("POST", "/act", body, headers | {"Content-Type": "text/plain"})
        status = link.getresponse().status
    assert status in (101, 200, 403)
    return status != 403


def test_a_web_page_is_neither_served_nor_recorded(protocol, tmp_path):
    recorder = Recorder(tmp_path / "seen", 60, "a checkpoint")
    with serving(protocol, recorder=recorder) as connect:
        for headers in [
            {"Origin": "https://example.org"},
            {"Origin": "null"},
            {"Origin": ""},
            {"Origin": "http://127.0.0.1"},
            {"Origin": "http://localhost:3000", "Host": "localhost:{port}"},
            {"Host": "example.org"},
            {"Host": "127.0.0.1.example.org:{port}"},
            {"Host": "example.org:{port}", "Origin": "http://example.org:{port}"},
        ]:
            assert not is_served(protocol, connect.port, **headers), headers
    recorder.close()
    assert not list(recorder.folder.iterdir())


def test_clients_that_are_no_browsers_are_served(protocol):
    with serving(protocol, allowed_hosts=["example.org"]) as connect:
        for headers in [
            {},
            {"Origin": "http://127.0.0.1:{port}"},  # As websocket-client sends it.
            {"Host": "localhost:9000", "Origin": "http://localhost:9000"},  # Through `ssh -L`.
            {"Host": "0.0.0.0:{port}"},  # openpi's default address.
            {"Host": "[::1]:{port}"},
            {"Host": socket.gethostname()},
            {"Host": "Example.org:{port}"},
        ]:
            assert is_served(protocol, connect.port, **headers), headers


def test_requests_posts_as_upstreams_clients_do():
    with serving("openvla") as connect, requests.Session() as session:
        session.trust_env = False
        body = encoded("openvla", request("openvla"))
        assert len(session.post(f"http://127.0.0.1:{connect.port}/act", body).json()) == 3


def test_a_key_vouches_for_any_name_and_for_no_page(protocol):
    with serving(protocol, key="secret") as connect:
        keyed = {"Authorization": "Api-Key secret"}
        assert is_served(protocol, connect.port, Host="example.org", **keyed)
        assert not is_served(protocol, connect.port, Origin="https://example.org", **keyed)


@pytest.mark.parametrize(("origin", "is_refused"), [(None, False), ("http://example.org", True)])
def test_across_a_network_only_a_browser_must_use_a_known_name(origin, is_refused):
    access = AccessControl(ServeSettings(), None, is_loopback=False)
    with pytest.raises(CalibError, match="Host header") if is_refused else nullcontext():
        access.refuse_web_page(origin, "example.org")


@pytest.mark.parametrize("host", ["0.0.0.0", "0"])
def test_a_server_beyond_loopback_needs_a_key_before_it_reads_anything(host):
    with pytest.raises(SystemExit, match=r"CALIB_API_KEY.*allow_keyless=true"):
        main(["serve", "model.checkpoint=./no-such-folder", f"host={host}", "port=0"])


def test_a_key_or_the_users_word_lets_it_bind():
    """These sockets are bound and never listen, so no connection can be made to them."""
    wide = {"host": "0.0.0.0", "port": 0}
    for settings, key in ((wide, "secret"), (wide | {"allow_keyless": True}, None)):
        with bound_socket(ServeSettings.parse(settings), key) as bound:
            assert bound.getsockname()[0] == "0.0.0.0"
    with pytest.raises(CalibError, match="allow_keyless"):
        bound_socket(ServeSettings.parse(wide), None).__enter__()
