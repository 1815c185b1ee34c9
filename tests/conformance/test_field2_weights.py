"""The field's cases about which tensors a policy runs with."""

import re
import runpy

import pytest

import calib
from calib import CalibError
from tests.conformance.reference import MODELS, OPENVLA, REFERENCE, read, relative_error
from tests.support.acting import actions_of
from tests.support.targets import model_at

FIELD = REFERENCE / "field2"
SMOLVLA = {"base": str(MODELS / "smolvla/backbone")}


@pytest.fixture
def built(tmp_path):
    build = runpy.run_path(str(FIELD / "build.py"))["build"]
    return lambda case, twin=False: build(FIELD / case, tmp_path / f"{case}-{twin}", twin)


@pytest.mark.parametrize(
    ("case", "keys", "within"),
    [("lora_adapter", SMOLVLA, 0.02), ("saved_twice", SMOLVLA, 0), ("quantiles_only", {}, 0)],
)
def test_a_case_acts_as_its_twin(case, keys, within, built):
    found, expected = (actions_of(built(case, twin), **keys) for twin in (False, True))
    print(f"{case}: {relative_error(found, expected):.2g}")
    assert relative_error(found, expected) <= within


def test_int8_weights(built):
    with pytest.raises(CalibError, match=r"is quantized already.*SCB.*bitsandbytes"):
        calib.load_policy(built("int8_weights"), **SMOLVLA)


def test_oft_without_head(built):
    with pytest.raises(CalibError, match="has no action head"):
        calib.load_policy(built("oft_without_head"))
    assert actions_of(built("oft_without_head", twin=True)).size


def test_every_tensor_of_the_released_openvla_is_read_or_known_to_be_unread(built):
    """The tiny one has its layout, with fewer layers."""
    released = read(OPENVLA / "real_openvla_7b/model.safetensors.index.json")["weight_map"]
    model = model_at(built("quantiles_only"))
    kinds = {re.sub(r"\d+", "0", name) for name, _ in model.network().named_parameters()}
    others = [name for name in released if re.sub(r"\d+", "0", name) not in kinds]
    assert len(released) > 900 and all(map(model.tensors.is_unread, others))
