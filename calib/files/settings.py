"""A checkpoint's JSON files. A value of the wrong kind, or a missing one, is explained as such.

The classes give the kinds of the keys that some family reads. Other keys are not checked.
"""

import json
import math
import posixpath
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError
from typing_extensions import TypedDict  # pydantic takes typing's own only from Python 3.12 on.

from calib.base import limits
from calib.base.errors import CalibError, DamagedDataError
from calib.files.documents import read_json

T = TypeVar("T")
_Pair = Annotated[list[T], Field(min_length=2, max_length=2)]
_Triple = Annotated[list[T], Field(min_length=3, max_length=3)]
_Flag = Literal[True, False, 1, 0]
_Positive = Annotated[FiniteFloat, Field(gt=0)]
_Size = Annotated[int, Field(ge=1, le=limits.WIDTH)]
_Count = Annotated[int, Field(ge=1, le=limits.CHUNK)]
_CountOrZero = Annotated[int, Field(ge=0, le=limits.CHUNK)]
_CountOrAll = Annotated[int, Field(ge=-1, le=limits.CHUNK)]
_Pixels = Annotated[int, Field(ge=1, le=2**40)]
_Side = Annotated[int, Field(ge=1, le=math.isqrt(limits.IMAGE_PIXELS))]
_Object = dict[str, Any]


class _Feature(TypedDict, total=False):
    type: str
    shape: list[_Size]


class _OpenXStatistics(TypedDict, total=False):
    action: _Object
    proprio: _Object | None


class _Transformer(TypedDict, total=False):
    hidden_size: _Size
    intermediate_size: _Size
    out_hidden_size: _Size
    patch_size: _Size
    tokens_per_second: _Size
    num_hidden_layers: _Count
    num_attention_heads: _Count
    depth: _Count
    num_heads: _Count
    deepstack_visual_indexes: list[_CountOrZero]


class _Backbone(_Transformer, total=False):
    text_config: _Transformer
    vision_config: _Transformer
    scale_factor: _Count


class _ValueHead(TypedDict, total=False):
    head_type: str
    activation: str
    depth: _CountOrZero


class _ValueBins(TypedDict, total=False):
    min_value: FiniteFloat
    max_value: FiniteFloat
    bin_edges: list[FiniteFloat] | None


class _ValueTokens(TypedDict, total=False):
    value_token_repeat: _Count
    relative_value_token_repeat: _Count


class _Config(_Backbone, _ValueTokens, total=False):
    action_act: str
    action_chunk_size: _Count
    action_feature_names: list[Any] | None  # LeRobot copies a dataset's, which may be nested.
    add_image_special_tokens: _Flag
    attention_mode: str
    attn_implementation: str | None
    chunk_size: _Count
    empty_cameras: _CountOrZero
    image_max_pixels: _Pixels | None
    image_min_pixels: _Pixels | None
    image_resolution: _Pair[_Side]
    input_features: dict[str, _Feature] | None
    max_action_dim: _Size
    max_period: _Positive
    max_state_dim: _Size
    min_period: _Positive
    model_type: str
    norm_stats: dict[str, _OpenXStatistics] | None
    normalization_mapping: dict[str, str] | None
    num_action_layers: _Count
    num_denoise_steps: _Count
    num_expert_layers: _CountOrAll
    num_inference_steps: _Count
    num_steps: _Count
    num_value_heads: _Count
    num_vlm_layers: _CountOrAll
    output_features: dict[str, _Feature] | None
    paligemma_variant: str
    relative_exclude_joints: list[str] | None
    relative_value_head_config: _ValueHead | None
    relative_value_tokenizer_config: _ValueBins | None
    resize_imgs_with_padding: _Pair[_Side] | None
    self_attn_every_n_layers: _CountOrAll
    tokenizer_max_length: _Size
    type: str
    use_peft: _Flag | None
    use_relative_actions: _Flag | None
    value_head_config: _ValueHead | None
    value_tokenizer_config: _ValueBins | None
    vlm_base: str
    vlm_config: _Backbone | None
    vlm_model_name: str


class _StepConfig(TypedDict, total=False):
    action_names: list[Any] | None
    enabled: _Flag
    eps: FiniteFloat
    exclude_joints: list[str] | None
    include_state_in_prompt: _Flag
    max_length: _Size | None
    norm_map: dict[str, str] | None
    normalize_observation_keys: list[str] | None
    rename_map: dict[str, str] | None
    tokenizer_name: str | None


class _Step(TypedDict, total=False):
    registry_name: str | None
    class_name: Annotated[str | None, Field(alias="class")]
    state_file: str | None
    config: _StepConfig


class _Edges(TypedDict, total=False):
    shortest_edge: _Pixels
    longest_edge: _Pixels


class _Normalization(TypedDict, total=False):
    mean: _Triple[FiniteFloat]
    std: _Triple[_Positive]


class _ImageProcessor(TypedDict, total=False):
    do_resize: _Flag
    image_mean: _Triple[FiniteFloat]
    image_std: _Triple[_Positive]
    max_image_size: _Edges
    max_pixels: _Pixels | None
    merge_size: _Count
    min_pixels: _Pixels | None
    patch_size: _Count
    resample: Annotated[int, Field(ge=0, le=5)]
    size: _Edges
    temporal_patch_size: _Count
    tvf_normalize_params: _Pair[_Normalization]


class _Robots(TypedDict, total=False):
    action_chunk_size: _Count | None
    features: dict[str, dict[str, _Feature]]
    max_state_dim: _Size | None
    select_action_keys: dict[str, list[str]]
    select_state_keys: dict[str, list[str]]
    select_video_keys: dict[str, list[str]]
    state_mode: str | None
    stats: dict[str, dict[str, _Object]] | None


class _Processor(_ValueTokens, total=False):
    robot_config: _Robots | None
    use_meta: _Flag


class _Pipeline(TypedDict, total=False):
    steps: list[_Step]


class _ShardIndex(TypedDict, total=False):
    weight_map: dict[str, str]


class _OpenPiStatistics(TypedDict, total=False):
    norm_stats: dict[str, _Object]


class _ClipText(TypedDict, total=False):
    context_length: _Size
    vocab_size: _Size
    width: _Size
    heads: _Size
    layers: _Size


class _ClipModel(TypedDict, total=False):
    text_cfg: _ClipText


class _Clip(TypedDict, total=False):
    model_cfg: _ClipModel


_FILES: dict[str, Any] = {
    "config.json": _Config,
    "dataset_statistics.json": dict[str, _OpenXStatistics],
    "model.safetensors.index.json": _ShardIndex,
    "norm_stats.json": _OpenPiStatistics,
    "open_clip_config.json": _Clip,
    "policy_postprocessor.json": _Pipeline,
    "policy_preprocessor.json": _Pipeline,
    "preprocessor_config.json": _ImageProcessor,
    "processor_config.json": _Processor,
    "video_preprocessor_config.json": _ImageProcessor,
}
_EXPECTED = {
    "dict_type": "an object",
    "greater_than": "a positive number",
    "int_type": "a whole number",
    "literal_error": "true or false",
    "too_long": "a list of {max_length}",
    "too_short": "a list of {min_length}",
}
"""JSON's words for the errors that pydantic describes in Python's."""


class _MissingKeyError(CalibError, KeyError):
    __str__ = Exception.__str__


class _Settings(dict[str, Any]):
    origin = ""

    def __missing__(self, key: str) -> Any:
        raise _MissingKeyError(
            f"{self.origin} lacks '{key}'. Use a complete checkpoint of this model."
        )


def read_settings(path: Path, name: str, label: str) -> dict[str, Any]:
    """The file `name` of the checkpoint `label`, which lies at `path`."""
    origin = f"{name} of {label}"
    document = read_json(path)
    settings: _Settings = _naming_missing_keys(document, origin)
    try:
        _validator(posixpath.basename(name)).validate_python(document, strict=True)
    except ValidationError as error:
        problem = error.errors()[0]
        expected = _EXPECTED.get(problem["type"], problem["msg"].removeprefix("Input should be "))
        raise DamagedDataError(
            f"{origin} has {'.'.join(map(str, problem['loc']))} = "
            f"{json.dumps(problem['input']):.60}, which should be "
            f"{expected.format_map(problem.get('ctx', {}))}. Correct it, or restore the file."
        ) from None
    return settings


@cache
def _validator(file: str) -> TypeAdapter[Any]:
    return TypeAdapter(_FILES.get(file, Any))


def _naming_missing_keys(value: Any, origin: str, depth: int = 0) -> Any:
    limits.require_within(depth, limits.NESTING, f"The nesting of {origin}")
    if isinstance(value, list):
        return [_naming_missing_keys(item, origin, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    settings = _Settings((k, _naming_missing_keys(v, origin, depth + 1)) for k, v in value.items())
    settings.origin = origin
    return settings
