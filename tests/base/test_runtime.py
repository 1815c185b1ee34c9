"""Choosing a device, with torch's answers about the cards stood in for, and exact float32."""

from types import SimpleNamespace

import pytest
import torch

from calib import CalibError
from calib.base import runtime
from calib.base.terminal import show_log
from tests.support.running import succeed

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def cards(monkeypatch):
    """Two cards, of which only the second has bfloat16."""
    state, ones = SimpleNamespace(current=0, error=None), torch.ones

    def on_card(*shape, device):
        if state.error and device.startswith("cuda"):
            raise RuntimeError(state.error)
        return ones(*shape)

    def exchange(index):
        before, state.current = state.current, index
        return before

    def properties(index):
        return SimpleNamespace(major=(7, 8)[index])

    monkeypatch.setattr(torch, "ones", on_card)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: state.current)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange)
    return state


def test_auto_takes_a_card_only_if_it_computes(cards, capsys):
    show_log()
    assert runtime.resolve_device("auto") == "cuda" and not capsys.readouterr().err
    cards.error = f"{NO_KERNEL}\nSearch for more"
    chosen = runtime.resolve_runtime("auto", "auto", "auto")
    assert (chosen.device, chosen.batch_size) == ("cpu", 1)
    assert f"The CPU is used, because the GPU cannot be: {NO_KERNEL}. " in capsys.readouterr().err
    with pytest.raises(CalibError, match=f"device=cuda:1 cannot be used: {NO_KERNEL}. Try"):
        runtime.resolve_device("cuda:1")


def test_bfloat16_is_asked_of_the_named_card(cards):
    types = [
        runtime.resolve_runtime(name, "auto", 1).dtype for name in ("cuda:1", "cuda:0", "cuda")
    ]
    assert types == ["bfloat16", "float32", "float32"] and cards.current == 0


HOST = """
import torch
from calib.base.runtime import exact_float32

b = torch.backends
scopes = [b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul, b.mkldnn.conv, b.mkldnn.rnn]
def settings():
    return [scope.fp32_precision for scope in scopes]

{}
before = settings()
assert "tf32" in before
try:
    with exact_float32():
        with exact_float32():
            pass
        assert set(settings()) == {{"ieee"}}
        raise KeyError
except KeyError:
    assert settings() == before
{}
"""


@pytest.mark.parametrize(
    ("choice", "afterwards"),
    [
        ("", "assert b.cudnn.allow_tf32 and not b.cuda.matmul.allow_tf32"),
        ("b.cuda.matmul.allow_tf32 = True", "assert b.cuda.matmul.allow_tf32"),
        (
            "torch.set_float32_matmul_precision('medium')",
            "assert torch.get_float32_matmul_precision() == 'medium'",
        ),
        (
            "b.fp32_precision = 'ieee'; inherited = settings(); b.fp32_precision = 'tf32'",
            "b.fp32_precision = 'ieee'; assert settings() == inherited != before",
        ),
    ],
)
def test_float32_is_exact_inside_and_the_hosts_choice_returns(choice, afterwards, tmp_path):
    (tmp_path / "host.py").write_text(HOST.format(choice, afterwards))
    succeed("host.py")
