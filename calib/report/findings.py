"""What was noticed while the samples were made, gathered over all slices."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_CLIPPED_SHARE = 0.1  # Quantile scaling clips 2% by design.


class Findings:
    def __init__(self, notes: Sequence[Mapping[str, Any]]) -> None:
        self.seq_len: list[int] = [rows for note in notes for rows in note["seq_len"]]
        self.batch_size: int = min(note["batch_size"] for note in notes)
        self.thumbnails: dict[int, list[str]] = {}
        self._tally: Counter[str] = Counter()
        self._looks: dict[str, set[str]] = {}
        for note in notes:
            self._tally.update(note["tally"])
            self.thumbnails.update({int(i): images for i, images in note["thumbnails"].items()})
            for camera, look in note["looks"].items():
                self._looks.setdefault(camera, set()).add(look)

    def counted(self, kind: str) -> dict[str, int]:
        prefix = f"{kind}:"
        found = ((key, count) for key, count in self._tally.items() if key.startswith(prefix))
        return {key.removeprefix(prefix): count for key, count in found if count}

    def warnings(self) -> Iterator[str]:
        flat = self.counted("flat")
        for camera, frames in self.counted("frames").items():
            if camera in flat:
                how = f"is one constant colour in {flat[camera]} of {frames} frames"
            elif frames > 1 and len(self._looks[camera]) == 1 and "" not in self._looks[camera]:
                how = f"is constant: all {frames} frames show the same picture"
            else:
                continue
            yield f"Camera {camera} {how}. Choose another with dataset.cameras."
        actions = self.counted("actions")
        if (share := actions.get("clipped", 0) / actions.get("all", 1)) > _CLIPPED_SHARE:
            yield (
                f"{share:.0%} of the action values are clipped by the normalisation. "
                "Check that the statistics belong to this dataset (model.statistics)."
            )
