"""A policy's language model as one of transformers' own classes, for other people's quantizers."""

import copy

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from calib.base.errors import CalibError, shortlist
from calib.base.runtime import Runtime
from calib.files.cache import cache_folder
from calib.files.fingerprints import fingerprint
from calib.files.publishing import written_whole
from calib.nn.building import without_weights
from calib.nn.changes import hooked, rebuilt
from calib.nn.decoder import Decoder
from calib.nn.network import Network
from calib.policy.model import PolicyModel
from calib.policy.weights import fill

_CLASSES = {
    "llama": "LlamaForCausalLM",
    "gemma": "GemmaForCausalLM",
    # transformers has no class for these two with an output matrix and without the vision tower.
    "qwen2": "Qwen2_5_VLTextModel",
    "qwen3": "Qwen3VLTextModel",
}


def stock_language_model(model: PolicyModel, runtime: Runtime) -> PreTrainedModel:
    if model.checkpoint.compact:
        raise CalibError(
            f"{model.checkpoint.label} is quantized already, and may lack layers that the policy "
            "never reads. Give its original, or the folder of its target=checkpoint."
        )
    network = model.network("replay")
    _require_stock(network)
    language, tensors = model.language_model(), model.tensors
    config = copy.deepcopy(language.config)
    config.vocab_size = tensors.shape(tensors.table)[0]
    config.architectures = [_CLASSES[language.family]]
    config.dtype = runtime.torch_dtype
    config.tie_word_embeddings = False  # So that quantizing one of the two leaves the other.
    config.name_or_path = _folder_with(config)
    with without_weights():
        stock: PreTrainedModel = getattr(transformers, _CLASSES[language.family])(config)
    if isinstance(network.language.norm, nn.Identity):
        stock.base_model.norm = _SkippedNorm(config.hidden_size)

    def read(name: str) -> Tensor:
        return language.stored(name.removeprefix("model.")).to(runtime.device, runtime.torch_dtype)

    fill(stock, read)
    nn.Module.to(stock, runtime.device).eval()  # The rotary tables follow the weights.
    return stock


def _folder_with(config: PreTrainedConfig) -> str:
    """Tools such as llm-compressor read the config.json of the folder that a model came from."""
    text = config.to_json_string()
    folder = cache_folder() / "language_models" / fingerprint(text)
    with written_whole(folder / "config.json") as draft:
        draft.write_text(text, "utf-8")
    return str(folder)


class _SkippedNorm(nn.Module):
    """For a head that reads the last layer's own output. It keeps the checkpoint's weight, so that
    `save_pretrained` still writes a whole model."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return x


def _require_stock(network: Network) -> None:
    """Refuse a language model that a plugin has made into something that transformers lacks."""
    language = network.language
    if type(language) is not Decoder:
        reason = f"it is a {type(language).__name__} of the plugin's own"
    elif type(network).language_context is not Network.language_context:
        reason = "its network derives positions or attention in a way of its own"
    elif names := hooked(language.layers):
        reason = f"it has hooks on the layers {shortlist(names, 3)}"
    elif names := _unlike_stock(language):
        reason = f"it differs from {_CLASSES[language.family]} in {shortlist(names, 3)}"
    else:
        return
    raise CalibError(
        f"transformers cannot express the language model of {network.tensors.checkpoint.label}: "
        f"{reason}. Work on `calib.load_policy(…).network`, with calib.activations."
    )


def _unlike_stock(language: Decoder) -> list[str]:
    with without_weights():
        plain = Decoder(language.family, language.config)
    if isinstance(language.norm, nn.Identity):
        plain.norm = nn.Identity()
    return [name for name in rebuilt(language, plain) if not name.startswith("embed_tokens")]
