import pytest

from tests.support import checkpoints, policies

BUILDERS = {
    "openvla_oft": checkpoints.openvla,
    "openvla_autoregressive": checkpoints.plain_openvla,
    "smolvlm": checkpoints.smolvlm,
    "smolvla": policies.smolvla,
    "pi05": policies.pi05,
    "eo1": policies.eo1,
    "rynnvalue": policies.rynnvalue,
}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a family's tiny checkpoint. Never change it."""
    root = tmp_path_factory.mktemp("policies")
    return lambda name: root / name if (root / name).exists() else BUILDERS[name](root / name)


@pytest.fixture(params=BUILDERS)
def family(request):
    return request.param
