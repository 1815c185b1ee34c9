"""openpi's own client. It asks for NumPy 1, so the tests' environment does not bring it."""

import numpy as np
import pytest

import calib
from tests.serve.robots import serving
from tests.support.observations import observe


def test_it_gets_the_policys_actions_and_is_told_of_a_mistake(tiny_openvla):
    openpi = pytest.importorskip(
        "openpi_client.websocket_client_policy", reason="pip install --no-deps openpi-client"
    )
    policy = calib.load_policy(tiny_openvla)
    seen = observe(policy)
    keys = ("observation/image", "observation/wrist_image", "observation/state", "prompt")
    request = dict(zip(keys, (*seen.images.values(), seen.state, seen.task), strict=True))
    with serving("openpi", policy, key="secret", metadata={"arm": "left"}) as robot:
        client = openpi.WebsocketClientPolicy("127.0.0.1", robot.port, api_key="secret")
        assert client.get_server_metadata()["arm"] == "left"
        actions = client.infer(request)["actions"]
        del request["observation/state"]
        with pytest.raises(RuntimeError, match="observation/state"):
            client.infer(request)
    np.testing.assert_array_equal(actions, policy.act(seen.images, seen.state, seen.task))
