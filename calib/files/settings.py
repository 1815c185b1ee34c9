"""A checkpoint's JSON files. A value of the wrong kind, or a missing one, is explained as such."""

import json
import math
import posixpath
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from calib.base import limits
from calib.base.errors import CalibError, DamagedDataError
from calib.files.documents import read_json


class _Kind(NamedTuple):
    words: str
    fits: Callable[[Any], bool]
    inside: Mapping[str, "_Kind"] = {}
    """The kinds of its items, by key. `*` stands for every item; other keys are not checked."""


def _whole(least: int, most: int) -> _Kind:
    words = f"a whole number from {least:,} to {most:,}"
    return _Kind(words, lambda value: type(value) is int and least <= value <= most)


def _list(item: _Kind, length: int | None = None) -> _Kind:
    words = f"a list of {length}" if length else "a list"
    return _Kind(words, lambda v: isinstance(v, list) and length in (None, len(v)), {"*": item})


def _object(*groups: Mapping[str, _Kind], **items: _Kind) -> _Kind:
    inside = {key: kind for group in (*groups, items) for key, kind in group.items()}
    return _Kind("an object", lambda value: isinstance(value, dict), inside)


def _each(item: _Kind) -> _Kind:
    return _object({"*": item})


def _or_null(kind: _Kind) -> _Kind:
    return kind._replace(fits=lambda value: value is None or kind.fits(value))


def _all(keys: str, kind: _Kind) -> dict[str, _Kind]:
    return dict.fromkeys(keys.split(), kind)


_ANYTHING = _Kind("anything", lambda value: True)
_TEXT = _Kind("text", lambda value: isinstance(value, str))
_FLAG = _Kind("true or false", lambda value: value in (True, False))
_NUMBER = _Kind("a number", lambda v: type(v) in (int, float) and abs(v) < math.inf)
_POSITIVE = _Kind("a positive number", lambda value: _NUMBER.fits(value) and value > 0)
_SIZE, _COUNT = _whole(1, limits.WIDTH), _whole(1, limits.CHUNK)
_PIXELS, _SIDES = _whole(1, 2**40), _list(_whole(1, math.isqrt(limits.IMAGE_PIXELS)), 2)
_TEXTS = _list(_TEXT)
_NAMES = _or_null(_list(_ANYTHING))  # LeRobot copies a dataset's, which may be lists in a list.

_FEATURES = _each(_object(type=_TEXT, shape=_list(_SIZE)))
_STATISTICS = _each(_object())  # Their values are checked when they are used.
_OPEN_X = _each(_object(action=_object(), proprio=_or_null(_object())))
_TRANSFORMER = _object(
    _all("hidden_size intermediate_size out_hidden_size patch_size tokens_per_second", _SIZE),
    _all("num_hidden_layers num_attention_heads depth num_heads", _COUNT),
    deepstack_visual_indexes=_list(_whole(0, limits.CHUNK)),
)
_BACKBONE = _object(
    _TRANSFORMER.inside, text_config=_TRANSFORMER, vision_config=_TRANSFORMER, scale_factor=_COUNT
)
_HEAD = _or_null(_object(head_type=_TEXT, activation=_TEXT, depth=_whole(0, limits.CHUNK)))
_BINS = _or_null(_object(_all("min_value max_value", _NUMBER), bin_edges=_or_null(_list(_NUMBER))))
_REPEATS = _all("value_token_repeat relative_value_token_repeat", _COUNT)
_CONFIG = _object(
    _BACKBONE.inside,
    _REPEATS,
    _all("chunk_size action_chunk_size num_steps num_inference_steps num_denoise_steps", _COUNT),
    _all("num_action_layers num_value_heads", _COUNT),
    _all("max_state_dim max_action_dim tokenizer_max_length", _SIZE),
    _all("num_vlm_layers num_expert_layers self_attn_every_n_layers", _whole(-1, limits.CHUNK)),
    _all("model_type type vlm_model_name vlm_base attention_mode action_act", _TEXT),
    _all("use_relative_actions use_peft", _or_null(_FLAG)),
    _all("input_features output_features", _or_null(_FEATURES)),
    _all("image_min_pixels image_max_pixels", _or_null(_PIXELS)),
    _all("min_period max_period", _POSITIVE),
    _all("value_head_config relative_value_head_config", _HEAD),
    _all("value_tokenizer_config relative_value_tokenizer_config", _BINS),
    action_feature_names=_NAMES,
    add_image_special_tokens=_FLAG,
    attn_implementation=_or_null(_TEXT),
    empty_cameras=_whole(0, limits.CHUNK),
    image_resolution=_SIDES,
    norm_stats=_or_null(_OPEN_X),
    normalization_mapping=_or_null(_each(_TEXT)),
    paligemma_variant=_TEXT,
    relative_exclude_joints=_or_null(_TEXTS),
    resize_imgs_with_padding=_or_null(_SIDES),
    vlm_config=_or_null(_BACKBONE),
)
_STEP = _object(
    _all("registry_name class state_file", _or_null(_TEXT)),
    config=_object(
        _all("rename_map norm_map", _or_null(_each(_TEXT))),
        _all("exclude_joints normalize_observation_keys", _or_null(_TEXTS)),
        action_names=_NAMES,
        enabled=_FLAG,
        include_state_in_prompt=_FLAG,
        eps=_NUMBER,
        max_length=_or_null(_SIZE),
        tokenizer_name=_or_null(_TEXT),
    ),
)
_MEANS, _DEVIATIONS = _list(_NUMBER, 3), _list(_POSITIVE, 3)
_EDGES = _object(_all("shortest_edge longest_edge", _PIXELS))
_IMAGES = _object(
    _all("patch_size merge_size temporal_patch_size", _COUNT),
    _all("min_pixels max_pixels", _or_null(_PIXELS)),
    do_resize=_FLAG,
    image_mean=_MEANS,
    image_std=_DEVIATIONS,
    max_image_size=_EDGES,
    resample=_whole(0, 5),
    size=_EDGES,
    tvf_normalize_params=_list(_object(mean=_MEANS, std=_DEVIATIONS), 2),
)
_ROBOTS = _object(
    _all("select_video_keys select_state_keys select_action_keys", _each(_TEXTS)),
    action_chunk_size=_or_null(_COUNT),
    features=_each(_FEATURES),
    max_state_dim=_or_null(_SIZE),
    state_mode=_or_null(_TEXT),
    stats=_or_null(_each(_STATISTICS)),
)
_CLIP = _object(_all("context_length vocab_size width heads layers", _SIZE))
_FILES = {
    "config.json": _CONFIG,
    "dataset_statistics.json": _OPEN_X,
    "model.safetensors.index.json": _object(weight_map=_each(_TEXT)),
    "norm_stats.json": _object(norm_stats=_STATISTICS),
    "open_clip_config.json": _object(model_cfg=_object(text_cfg=_CLIP)),
    "processor_config.json": _object(_REPEATS, use_meta=_FLAG, robot_config=_or_null(_ROBOTS)),
    **_all("policy_preprocessor.json policy_postprocessor.json", _object(steps=_list(_STEP))),
    **_all("preprocessor_config.json video_preprocessor_config.json", _IMAGES),
}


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

    def checked(value: Any, kind: _Kind, keys: tuple[str | int, ...]) -> Any:
        limits.require_within(len(keys), limits.NESTING, f"The nesting of {origin}")
        if not kind.fits(value):
            raise DamagedDataError(
                f"{origin} has {'.'.join(map(str, keys))} = {json.dumps(value):.60}, which should "
                f"be {kind.words}. Correct it, or restore the file."
            )
        usual = kind.inside.get("*", _ANYTHING)
        if isinstance(value, list):
            return [checked(item, usual, (*keys, n)) for n, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        settings = _Settings(
            (k, checked(item, kind.inside.get(k, usual), (*keys, k))) for k, item in value.items()
        )
        settings.origin = origin
        return settings

    kind = _FILES.get(posixpath.basename(name), _ANYTHING)
    settings: _Settings = checked(read_json(path), kind, ())
    return settings
