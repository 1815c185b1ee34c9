"""The least room that the steps' files take, so that a run that cannot fit is refused at once."""

import re

from calib.policy.language_model import LanguageModel
from calib.sets.calibration_set import CalibrationSet


def gguf_bytes(model: LanguageModel, preset: str) -> float:
    """The matrices and one token table, at the bits in the preset's name, or else 16."""
    config = model.config
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads)
    layer_rows = heads * model.head_size + 3 * config.intermediate_size
    weights = (config.num_hidden_layers * layer_rows + config.vocab_size) * config.hidden_size
    named = re.search(r"\d+", preset)
    return float(weights * (16 if named is None else int(named[0])) / 8)


def activation_bytes(samples: CalibrationSet) -> float:
    """The set's hidden states between two layers, in float32."""
    return (
        4.0 * int(samples.frames["seq_len"].to_numpy().sum()) * int(samples.metadata["hidden_dim"])
    )
