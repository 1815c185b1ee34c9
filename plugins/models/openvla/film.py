"""FiLM's towers, which OFT saves in a file of their own with their LoRA not yet merged."""

from calib.contracts.tensor_index import TensorIndex

FILM = "film"
"""The prefix that calib gives that file's tensors, since the shards' unused towers have their
names."""
_LARGEST_ALPHA = 16


def film_scale(layer: str, rank: int) -> float:
    """OFT reads no setting for these towers, and derives LoRA's alpha from its rank."""
    return min(rank, _LARGEST_ALPHA) / rank


class FilmTensors(TensorIndex):
    """OFT loads that file only with its LoRA in it, so a merged matrix is saved as the base's."""

    def saved_as(self, name: str) -> tuple[str, ...]:
        checkpoint, (layer, _, kind) = self.checkpoint, name.rpartition(".")
        if name.startswith(f"{FILM}.") and not checkpoint.compact:
            saved = checkpoint.files.arrays(checkpoint.attached[FILM])
            if (wrapped := f"{layer}.base_layer.{kind}").removeprefix(f"{FILM}.") in saved:
                update = [f"{layer}.lora_B.default.weight"] if kind == "weight" else []
                return wrapped, *update
        return super().saved_as(name)
