import pytest

from tests.policy.conftest import tiny  # noqa: F401
from tests.serve.robots import PROTOCOLS


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param
