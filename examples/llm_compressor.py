"""Quantizes a Llama to 4 bits with llm-compressor's GPTQ, calibrated on a set.

llm-compressor needs an older transformers than calib, so it has an environment of its own.
Reading a set needs little: see "Other quantizers" in docs/sets.md.

    python examples/llm_compressor.py SET LLAMA_FOLDER OUTPUT_FOLDER
"""

import sys
from pathlib import Path

from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import calib


def quantize(set_path: str, model: PreTrainedModel, tokenizer_folder: str) -> None:
    oneshot(
        model=model,
        # Required, although nothing is tokenized.
        processor=AutoTokenizer.from_pretrained(tokenizer_folder),
        dataset=calib.load(set_path).dataloader(dtype=model.dtype),
        recipe=GPTQModifier(targets="Linear", scheme="W4A16", ignore=["lm_head"]),
    )


if __name__ == "__main__":
    set_path, llama, output = sys.argv[1:]
    model = AutoModelForCausalLM.from_pretrained(llama)
    quantize(set_path, model, llama)
    model.save_pretrained(Path(output), save_compressed=True)
