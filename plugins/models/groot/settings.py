"""What GR00T's JSON files may say, with upstream's defaults. Other keys are passed over."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from calib.base import limits
from calib.base.errors import DamagedDataError

BACKBONE = "nvidia/Cosmos-Reason2-2B"
_Count = Annotated[int, Field(ge=1, le=limits.CHUNK)]
_Width = Annotated[int, Field(ge=1, le=limits.WIDTH)]
_Side = Annotated[int, Field(ge=1, le=2**12)]
_Offset = Annotated[int, Field(ge=-limits.CHUNK, le=limits.CHUNK)]
Statistics = dict[str, dict[str, dict[str, Any]]]
"""One embodiment's statistics: by `state`, `action` or `relative_action`, by group, and by name."""


class Stated(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def read(cls, values: Any, origin: str) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"]))
            found = (
                "no " + key if problem["type"] == "missing" else f"{key} = {problem['input']!r:.60}"
            )
            raise DamagedDataError(
                f"{origin} has {found}, which calib cannot run: {problem['msg']}. "
                "Correct it, or restore the file."
            ) from None


class Blocks(Stated):
    num_layers: Annotated[int, Field(ge=0, le=limits.CHUNK)]
    num_attention_heads: _Count
    attention_head_dim: _Count
    positional_embeddings: None
    activation_fn: Literal["gelu-approximate"] = "gelu-approximate"


class HeadBlocks(Blocks):
    interleave_self_attention: Literal[True] = True
    norm_type: Literal["ada_norm"] = "ada_norm"
    norm_elementwise_affine: Literal[False] = False


class Sizes(Stated):
    """A native `config.json`."""

    model_name: str = BACKBONE
    select_layer: _Count = 16
    backbone_embedding_dim: _Width = 2048
    use_vlln: bool = True
    vl_self_attention_cfg: Blocks | None = None
    diffusion_model_cfg: HeadBlocks
    use_alternate_vl_dit: bool = True
    attend_text_every_n_blocks: _Count = 2
    hidden_size: _Width = 1024
    add_pos_embed: bool = True
    state_history_length: Literal[1] = 1
    max_state_dim: _Width = 132
    max_action_dim: _Width = 132
    action_horizon: _Count = 40
    num_inference_timesteps: _Count = 4
    num_timestep_buckets: _Width = 1000


class ActionRule(Stated):
    rep: str = "ABSOLUTE"
    type: str = "NON_EEF"
    format: str = "DEFAULT"
    state_key: str | None = None


class Modality(Stated):
    modality_keys: list[str] = Field(min_length=1)
    delta_indices: list[_Offset] = Field(default=[0], min_length=1, max_length=limits.CHUNK)
    sin_cos_embedding_keys: list[str] | None = None
    mean_std_embedding_keys: list[str] | None = None
    action_configs: list[ActionRule] | None = None


class StateAndAction(Stated):
    state: Modality
    action: Modality


class Modalities(StateAndAction):
    video: Modality
    language: Modality | None = None


class Pictures(Stated):
    use_albumentations: bool = False
    letter_box_transform: bool = False
    image_target_size: tuple[_Side, _Side] | None = None
    image_crop_size: tuple[_Side, _Side] | None = None
    shortest_image_edge: _Side | None = None
    crop_fraction: Annotated[float, Field(gt=0, le=1)] | None = None


class ScalingRules(Stated):
    use_percentiles: bool = False
    use_relative_action: bool = False
    clip_outliers: bool = True
    apply_sincos_state_encoding: bool = False


class Processing(Pictures, ScalingRules):
    """A native checkpoint's `processor_kwargs`."""

    modality_configs: Mapping[str, Any]
    formalize_language: bool = True
    exclude_state: bool = False


class Tables(Stated):
    """A native `statistics.json`, and its `embodiment_id.json`."""

    statistics: dict[str, Statistics] = {}
    ids: dict[str, NonNegativeInt] = {}


class EncodeStep(Pictures):
    model_name: str = BACKBONE


class PackStep(Stated):
    embodiment_tag: str = "new_embodiment"
    embodiment_mapping: dict[str, NonNegativeInt] | None = None
    state_horizon: Literal[1] = 1
    video_horizon: _Count | None = None
    video_modality_keys: list[str] | None = None
    formalize_language: bool = True
    normalize_min_max: bool = True
    clip_outliers: bool = True


class DecodeStep(ScalingRules):
    raw_stats: Statistics
    modality_config: StateAndAction
    action_decode_transform: Literal["libero"] | None = None


class UnpackStep(Stated):
    normalize_min_max: bool = True
    clip_normalized_action: bool = False
    libero_gripper_action: bool = False
    libero_gripper_binarize: Literal[True] = True


class LeRobotConfig(Stated):
    base_model_path: str | None = None
    chunk_size: _Count = 40
    n_action_steps: _Count = 40
    num_inference_timesteps: _Count | None = None
    action_decode_transform: str | None = None


class Columns(Stated):
    start: NonNegativeInt
    end: NonNegativeInt
    original_key: str | None = None


class Alias(Stated):
    original_key: str | None = None


class DatasetModalities(Stated):
    """A dataset's `meta/modality.json`."""

    state: dict[str, Columns] = {}
    action: dict[str, Columns] = {}
    video: dict[str, Alias] = {}
    annotation: dict[str, Alias] = {}
