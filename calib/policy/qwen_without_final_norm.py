"""Qwen3-VL's language model for a head that reads the last layer's own output, as GR00T's does.

No setting of transformers leaves out the final norm. So `save_pretrained` copies this file beside
the weights, where it must do without calib.
"""

from torch import nn
from transformers import Qwen3VLTextConfig, Qwen3VLTextModel
from transformers.models.auto.configuration_auto import AutoConfig
from transformers.models.auto.modeling_auto import AutoModel

AUTO_MAP = {
    "AutoConfig": "qwen_without_final_norm.QwenWithoutFinalNormConfig",
    "AutoModel": "qwen_without_final_norm.QwenWithoutFinalNorm",
}


class QwenWithoutFinalNormConfig(Qwen3VLTextConfig):
    # Under Qwen's own type, `AutoModel` would build the stock class and norm the output.
    model_type = "qwen3_vl_text_without_final_norm"


class QwenWithoutFinalNorm(Qwen3VLTextModel):
    config: QwenWithoutFinalNormConfig

    def __init__(self, config: QwenWithoutFinalNormConfig) -> None:
        super().__init__(config)
        self.norm = nn.Identity()  # type: ignore[assignment]


QwenWithoutFinalNormConfig.register_for_auto_class()  # type: ignore[no-untyped-call]
QwenWithoutFinalNorm.register_for_auto_class()  # type: ignore[no-untyped-call]
# A tool in this process can then read the configuration without being told to trust its code.
AutoConfig.register(QwenWithoutFinalNormConfig.model_type, QwenWithoutFinalNormConfig, True)
AutoModel.register(QwenWithoutFinalNormConfig, QwenWithoutFinalNorm, True)
