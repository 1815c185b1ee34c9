"""Merges LoRA into the matrices that it adapts, each when it is read, as peft computes it."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from calib.base.errors import CalibError, shortlist
from calib.files.arrays import Array, ComputedArray, StoredArray, widened
from calib.files.quantized import require_float
from calib.files.weight_files import Entry

Scale = Callable[[str, int], float]
"""The factor of B A, from a layer's name and its rank."""

_FACTOR = re.compile(
    r"(?P<layer>.+)\.lora_(?P<role>(?:embedding_)?[AB]|magnitude_vector)"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?:\.(?P<kind>weight|bias))?"
)
_PEFT_MODEL = re.compile(r"(?<![^.])base_model\.model\.")
_WRAPPED = re.compile(r"\.(base_layer|modules_to_save\.[^.]+)(?=\.)")
_RESPELT = re.compile(r"(?<![^.])((model|vision_model|language_model)\.|action_(?=time_mlp))")
"""The parts of a name that upstream's loaders add or drop between a file and its model."""


def is_factor(name: str) -> bool:
    return "lora_" in name and bool(_FACTOR.fullmatch(name))


def with_lora(
    base: Mapping[str, Entry], saved: Mapping[str, Entry], scale: Scale, label: str
) -> dict[str, Entry]:
    """The tensors of the plain model, given those that peft `saved`.

    Those are an adapter for `base`, or else a whole state dict. Factors that have no matrix keep
    their names, so that they are missed later.
    """
    saved = {_PEFT_MODEL.sub("", name, 1): entry for name, entry in saved.items()}
    factors = {name: found for name in saved if (found := _FACTOR.fullmatch(name))}
    if len(adapters := {found["adapter"] for found in factors.values()}) > 1:
        raise CalibError(
            f"{label} holds several adapters ({shortlist(sorted(map(str, adapters)))}), and does "
            "not say which were active. Merge those with peft, and save the model again."
        )
    plain, spelling = dict(base), _spelling_in(base)
    # An adapter has each retrained module under its plain name, and may repeat its biases.
    copies = (".original_module.", ".modules_to_save.") if base else (".original_module.",)
    for name, entry in saved.items():
        if name not in factors and not any(mark in name for mark in copies):
            plain[spelling(_WRAPPED.sub("", name))] = entry
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for name, found in factors.items():
        layers[found["layer"]]["bias" if found["kind"] == "bias" else found["role"]] = name
    for layer, names in layers.items():
        weight, bias = spelling(f"{layer}.weight"), spelling(f"{layer}.bias")
        if weight not in plain or ("bias" in names and bias not in plain):
            plain |= {spelling(name): saved[name] for name in names.values()}
            continue
        update = _Update(layer, {role: saved[name] for role, name in names.items()}, scale, label)
        plain[weight] = Entry(plain[weight].file, partial(update.weight, plain[weight]))
        if "bias" in names:
            plain[bias] = Entry(plain[bias].file, partial(update.bias, plain[bias]))
    return plain


def untied(
    base: Mapping[str, Entry], tied: Sequence[str], saved: Mapping[str, Entry]
) -> Mapping[str, Entry]:
    """Give a `tied` tensor both of its names if an adapter changes one, so the other is kept."""
    layers = tuple(_RESPELT.sub("", name).removesuffix("weight") for name in tied)
    names = (_RESPELT.sub("", _PEFT_MODEL.sub("", name, 1)) for name in saved)
    held = [base[name] for name in tied if name in base]
    if held and any(name.startswith(layers) for name in names):
        return {**dict.fromkeys(tied, held[0]), **base}
    return base


def _spelling_in(base: Mapping[str, Entry]) -> Callable[[str], str]:
    """An adapter has the names of the loaded model, which the base's file may spell otherwise."""
    alike: dict[str, list[str]] = defaultdict(list)
    for name in base:
        alike[_RESPELT.sub("", name)].append(name)
    lacks_root = bool(base) and not any(name.startswith("model.") for name in base)

    def spelling(name: str) -> str:
        found = alike.get(_RESPELT.sub("", name), [])
        return found[0] if len(found) == 1 else name.removeprefix("model." * lacks_root)

    return spelling


@dataclass(frozen=True)
class _Update:
    """What LoRA adds to one linear layer, convolution or token table."""

    layer: str
    factors: Mapping[str, Entry]
    scale: Scale
    label: str

    def weight(self, entry: Entry) -> StoredArray:
        """W + scale × B A. DoRA then gives each output's weights the length that it learnt."""
        base, (down, up) = entry.array(), self._pair()
        require_float(self.label, f"{self.layer}.weight", base)
        # A table is stored with its inputs first. A linear layer never is, so peft disregards
        # fan_in_fan_out for it.
        is_table, rank = "embedding_A" in self.factors, down.shape[0]
        outputs, *inputs = base.shape[::-1] if is_table else base.shape
        lengths = self.factors["magnitude_vector"].array() if self._is_dora else None
        fits = down.shape[1:] == tuple(inputs) and _sizes(up) == _without_ones(outputs, rank)
        if not fits or (lengths and _sizes(lengths) != _without_ones(outputs)):
            raise self._misfit()
        scale = np.float32(self.scale(self.layer, rank))

        def merged() -> Array:
            rows = (scale * _values(up).reshape(outputs, rank)) @ _values(down).reshape(rank, -1)
            rows += _values(base).T if is_table else _values(base).reshape(rows.shape)
            if lengths:
                rows *= (_values(lengths).ravel() / np.linalg.norm(rows, axis=1))[:, None]
            return np.ascontiguousarray(rows.T) if is_table else rows.reshape(base.shape)

        return ComputedArray(base.path, base.offset, np.dtype(np.float32), base.shape, merged)

    def bias(self, entry: Entry) -> StoredArray:
        """With `lora_bias`, B has a bias of its own."""
        base, added = entry.array(), self.factors["bias"].array()
        if added.shape != base.shape or self._is_dora:
            raise self._misfit()
        scale = np.float32(self.scale(self.layer, self._pair()[0].shape[0]))

        def merged() -> Array:
            return np.asarray(_values(base) + scale * _values(added))

        return ComputedArray(base.path, base.offset, np.dtype(np.float32), base.shape, merged)

    @property
    def _is_dora(self) -> bool:
        return "magnitude_vector" in self.factors

    def _pair(self) -> tuple[StoredArray, StoredArray]:
        for roles in (("A", "B"), ("embedding_A", "embedding_B")):
            if self.factors.keys() - {"bias", "magnitude_vector"} == set(roles):
                down, up = (self.factors[role].array() for role in roles)
                for factor in (down, up):
                    require_float(self.label, f"the LoRA of {self.layer}", factor)
                if len(down.shape) > 1 and down.shape[0]:
                    return down, up
        raise self._misfit()

    def _misfit(self) -> CalibError:
        return CalibError(
            f"The LoRA of {self.layer} in {self.label} is incomplete, or does not fit its matrix. "
            "Use an adapter with the model that it was trained on."
        )


def _values(stored: StoredArray) -> Array:
    return widened(stored.map()).astype(np.float32, copy=False)


def _sizes(stored: StoredArray) -> list[int]:
    return _without_ones(*stored.shape)


def _without_ones(*shape: int) -> list[int]:
    """For a convolution, peft pads the shapes of B and of DoRA's lengths with ones."""
    return [size for size in shape if size != 1]
