"""A policy's language model as one of transformers' own classes, for other people's quantizers."""

import copy

import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from calib.base.errors import CalibError, shortlist
from calib.base.runtime import Runtime
from calib.files.cache import cache_folder
from calib.files.fingerprints import fingerprint
from calib.files.publishing import written_whole
from calib.nn.building import settings_of, without_weights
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
    kind, config = _class_and_config(network.language)
    config.vocab_size = tensors.shape(tensors.table)[0]
    config.architectures = [kind.__name__]
    config.dtype = runtime.torch_dtype
    config.tie_word_embeddings = False  # So that quantizing one of the two leaves the other.
    config.name_or_path = _folder_with(config)
    with without_weights():
        stock = kind(config)

    def read(name: str) -> Tensor:
        return language.stored(name.removeprefix("model.")).to(runtime.device, runtime.torch_dtype)

    fill(stock, read)
    nn.Module.to(stock, runtime.device).eval()  # The rotary tables follow the weights.
    return stock


def _class_and_config(language: Decoder) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    if not _lacks_final_norm(language):
        return getattr(transformers, _CLASSES[language.family]), copy.deepcopy(language.config)

    from calib.policy import qwen_without_final_norm as own

    config = own.QwenWithoutFinalNormConfig(**settings_of(language.config.to_dict()))
    config.auto_map = dict(own.AUTO_MAP)
    return own.QwenWithoutFinalNorm, config


def _lacks_final_norm(language: Decoder) -> bool:
    return language.family == "qwen3" and isinstance(language.norm, nn.Identity)


def _folder_with(config: PreTrainedConfig) -> str:
    """Tools such as llm-compressor read the config.json of the folder that a model came from, and
    save that one in place of the model's own."""
    text = config.to_json_string()
    folder = cache_folder() / "language_models" / fingerprint(text)
    with written_whole(folder / "config.json") as draft:
        draft.write_text(text, "utf-8")
    return str(folder)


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
    if _lacks_final_norm(language):
        plain.norm = nn.Identity()
    return [name for name in rebuilt(language, plain) if not name.startswith("embed_tokens")]
