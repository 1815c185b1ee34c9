"""Quantizes a policy's language model to 4 bits with llm-compressor's GPTQ, calibrated on a set.

llm-compressor needs an older transformers than calib, so it has an environment of its own: see
"Other quantizers" in docs/research.md.

    python examples/llm_compressor.py CHECKPOINT SET OUTPUT_FOLDER
"""

import sys

from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from tokenizers import Tokenizer, models
from transformers import PreTrainedModel, PreTrainedTokenizerFast

import calib

# The usual groups of 128 weights do not divide SmolVLA's width.
SCHEME = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 32}}


def quantize(model: PreTrainedModel, set_path: str) -> None:
    oneshot(
        model=model,
        # It requires a tokenizer, although a set of embeddings has nothing to tokenize.
        processor=PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE())),
        dataset=calib.load(set_path).dataloader(dtype=model.dtype),
        recipe=GPTQModifier(config_groups={"linear": SCHEME}, ignore=["lm_head"]),
    )


if __name__ == "__main__":
    checkpoint, set_path, output = sys.argv[1:]
    model = calib.load_language_model(checkpoint)
    quantize(model, set_path)
    model.save_pretrained(output, save_compressed=True)
