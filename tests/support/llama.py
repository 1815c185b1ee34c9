"""Readers and a writer of GGUF files that share no code with calib's."""

import json
import subprocess

import gguf
import numpy as np
import torch
from torch.nn import functional


def llama_from_gguf(path, rows, allowed):
    """Final hidden states, computed as llama.cpp does and from the file's metadata alone."""
    reader = gguf.GGUFReader(path)
    weights = {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in reader.tensors}

    def field(name):
        return reader.fields[f"llama.{name}"].contents()

    def norm(x, name):
        eps = field("attention.layer_norm_rms_epsilon")
        return functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], eps)

    def heads(x):
        return x.view(len(x), -1, size).transpose(0, 1)

    def rotate(x):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * turns).flatten(-2)

    size, x = field("rope.dimension_count"), torch.tensor(rows)
    angles = torch.arange(len(x))[:, None] * field("rope.freq_base") ** (
        -torch.arange(0, size, 2) / size
    )
    turns = torch.polar(torch.ones_like(angles), angles)
    for layer in range(field("block_count")):
        w = {
            name.split(".")[2]: value.T
            for name, value in weights.items()
            if name.startswith(f"blk.{layer}.") and value.ndim == 2
        }
        q, k, v = (heads(norm(x, f"blk.{layer}.attn_norm") @ w[f"attn_{name}"]) for name in "qkv")
        assert (len(q), len(k)) == (field("attention.head_count"), field("attention.head_count_kv"))
        seen = functional.scaled_dot_product_attention(
            rotate(q), rotate(k), v, torch.tensor(allowed), enable_gqa=True
        )
        x = x + seen.transpose(0, 1).flatten(1) @ w["attn_output"]
        normed = norm(x, f"blk.{layer}.ffn_norm")
        x = x + (functional.silu(normed @ w["ffn_gate"]) * (normed @ w["ffn_up"])) @ w["ffn_down"]
    return norm(x, "output_norm").numpy()


def write_gguf(path, architecture, config, tensors):
    """A Qwen or a Gemma as llama.cpp's converter lays it out, but with no vocabulary."""
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if sections := config.rope_parameters.get("mrope_section"):
        writer.add_rope_dimension_sections([*sections, 0])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, tensor in tensors.items():
        values = tensor.float().numpy()
        values = values + (architecture == gguf.MODEL_ARCH.GEMMA and "norm" in name)
        writer.add_tensor(names.get_name(f"model.{name}", (".weight", ".bias")), values)
    finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def program(folder, name, *arguments):
    result = subprocess.run(
        [folder / name, *map(str, arguments)],
        capture_output=True,
        stdin=subprocess.DEVNULL,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result.stdout.decode(errors="replace")


def tokenize(folder, model, text):
    return json.loads(
        program(folder, "llama-tokenize", "-m", model, "-p", text, "--ids", "--log-disable")
    )


def generate(folder, model, prompt, tokens=8):
    options = ["-n", tokens, "--temp", 0, "-no-cnv", "--no-display-prompt", "-c", 256]
    return program(folder, "llama-completion", "-m", model, "-p", prompt, *options)


def read_imatrix(path):
    """The mean square of each matrix's inputs."""
    tensors = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}
    names = [name.removesuffix(".counts") for name in tensors if name.endswith(".counts")]
    return {n: tensors[f"{n}.in_sum2"].ravel() / tensors[f"{n}.counts"].item() for n in names}
