"""A sample: the named arrays made from one pick."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

import numpy as np

from calib.files.arrays import Array

Sample = dict[str, Array]

Content = Literal["embeddings", "targets", "inputs", "arrays", "observations"]
"""What a set's samples hold: a language model's input embeddings; the same without `inputs_embeds`;
a policy's preprocessed inputs; the arrays of a model that takes no tokens; or raw observations."""

COMPUTED: tuple[Content, ...] = ("embeddings", "arrays")
"""The contents that a model's embedder takes part in."""

Attention = Literal["causal", "bidirectional"]


NO_LABEL = -100
"""In `labels`, this marks a token that no loss is taken on."""


class Segment(IntEnum):
    """The kind of a token, as stored in `segments`."""

    TEXT = 0
    IMAGE = 1
    STATE = 2
    ACTION = 3
    VALUE = 4
    TIME = 5


def stacked_pictures(inputs: "Inputs") -> Sample:
    """`pictures`, uint8 [images, H, W, 3], which is how a network gets them by default."""
    return {"pictures": np.stack(inputs.pictures)} if len(inputs.pictures) else {}


@dataclass(frozen=True)
class Inputs:
    """What a sample is made from: the arrays that need no weights, and uint8 [H, W, 3] pictures."""

    sample: Sample
    pictures: Sequence[Array] = ()
    cameras: Sequence[str] = ()
    """The camera of each picture."""
    pixels: Callable[["Inputs"], Sample] = stacked_pictures
    """The processor's `pixels`. It runs only when the network is about to, since its result can be
    many times as large as the pictures."""

    def arrays(self) -> Sample:
        """All that a network takes of this sample."""
        return self.sample | self.pixels(self)


def attention_blocks(pattern: Attention, tokens: int) -> Array:
    """The compact form of an attention pattern: each token's block, numbered from 1.

    A token sees its own block and all earlier ones. A block with a negative number is private: it
    has its place by absolute value, but no other block sees it.
    """
    blocks = np.arange(1, tokens + 1, dtype=np.int32)
    return blocks if pattern == "causal" else np.ones_like(blocks)


def attention_allowed(blocks: Array) -> Array:
    """bool [tokens, tokens]: whether each query sees each key."""
    query, key = np.abs(blocks)[:, None], blocks[None, :]
    allowed: Array = (np.abs(key) == query) | ((key > 0) & (key < query))
    return allowed


def token_rows(input_ids: Array, segments: Array, pattern: Attention) -> Sample:
    """The arrays that every token model's sample has, for tokens at positions 0, 1, 2, …"""
    return {
        "input_ids": input_ids.astype(np.int64),
        "segments": segments.astype(np.uint8),
        "position_ids": np.arange(len(segments), dtype=np.int64),
        "attention_blocks": attention_blocks(pattern, len(segments)),
    }


def runs(*lengths: tuple[Segment, int]) -> Array:
    """Build `segments` from the kind and the length of each run of tokens."""
    kinds, counts = zip(*lengths, strict=True)
    return np.repeat(np.array(kinds, np.uint8), counts)


def sequence_length(sample: Mapping[str, Array]) -> int:
    """How many tokens a sample has. It is 0 for a model that takes no tokens."""
    return len(sample["segments"]) if "segments" in sample else 0


def in_real_units(normalized: Array, sample: Mapping[str, Array]) -> Array:
    """Cut the padding from normalised actions, and apply the sample's `action_units`: a scale and
    an offset for each column, or for each step and column."""
    scale, offset = sample["action_units"]
    return np.asarray(normalized[:, : scale.shape[-1]] * scale + offset)
