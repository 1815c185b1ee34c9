"""FiLM's towers, which OFT saves in a file of their own with their LoRA not yet merged."""

from functools import cached_property

import numpy as np

from calib.base.errors import CalibError
from calib.contracts.tensor_index import TensorIndex
from calib.files.arrays import Array, ComputedArray, StoredArray, widened

FILM = "film"
"""The prefix of that file's tensors. Under their own names lie the shards' unused towers."""
_LARGEST_ALPHA = 16


class MergedTensors(TensorIndex):
    """Gives a layer that has LoRA as a plain `weight` and `bias`."""

    def stored(self, name: str) -> StoredArray:
        saved, *update = self.saved_as(name)
        base = self.checkpoint.tensor(saved)
        if not update:
            return base
        up, down = (self.checkpoint.tensor(update[0].replace("lora_B", f"lora_{n}")) for n in "BA")
        rank = down.shape[0]
        if (up.shape[:2], down.shape[1:]) != ((base.shape[0], rank), base.shape[1:]):
            raise CalibError(
                f"The LoRA of {name} does not fit its matrix. Restore {base.path.name}."
            )

        def merged() -> Array:
            w, b, a = (widened(s.map()).astype(np.float32) for s in (base, up, down))
            product = b.reshape(-1, rank) @ a.reshape(rank, -1)
            return np.asarray(w + min(rank, _LARGEST_ALPHA) / rank * product.reshape(w.shape))

        return ComputedArray(base.path, 0, np.dtype(np.float32), base.shape, merged)

    def saved_as(self, name: str) -> tuple[str, ...]:
        layer, _, kind = name.rpartition(".")
        wrapped = f"{layer}.base_layer.{kind}"
        if not name.startswith(f"{FILM}.") or name in self._names or wrapped not in self._names:
            return super().saved_as(name)
        return (wrapped, f"{layer}.lora_B.default.weight") if kind == "weight" else (wrapped,)

    @cached_property
    def _names(self) -> set[str]:
        return set(self.checkpoint.names_under(FILM))
