import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaModel

from calib.nn import attention
from calib.nn.building import without_weights


@pytest.mark.parametrize("has_onednn", [True, False])
def test_attention_in_bfloat16_is_float32s_but_for_rounding(has_onednn, monkeypatch):
    monkeypatch.setattr(attention, "has_onednn", lambda *_: has_onednn)
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", 3 * 9 * 9)  # The last piece has one head.
    heads = torch.randn(3, 2, 4, 9, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    found, exact = (
        attention.attention(*heads),
        functional.scaled_dot_product_attention(*heads.float()),
    )
    assert found.dtype == torch.bfloat16 and (found - exact).norm() < 2**-7 * exact.norm()


def test_no_values_are_drawn_for_a_module_without_weights():
    called = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            called.add(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "vocab_size": 4}
    with Watching(), without_weights():
        LlamaModel(LlamaConfig(intermediate_size=8, **sizes))
    assert "empty" in called and not called & {"normal_", "uniform_"}
