"""What `calib quantize` made, by either route."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Result:
    name: str
    files: dict[str, Path] = field(default_factory=dict)
    quality: dict[str, Any] | None = None
    """What `<name>_quality.json` holds; None if nothing was quantized."""

    @property
    def policy(self) -> Path:
        """The compact policy's folder, for `calib.load_policy`."""
        return self.files["policy"]

    def errors_by_dimension(self) -> list[tuple[str, float]]:
        """The name of each dimension of the action, and its mean absolute error."""
        quality = self.quality or {}
        errors = quality.get("action_error_by_dimension") or ()
        names = quality.get("action_names") or [f"action {n}" for n in range(len(errors))]
        return list(zip(names, errors, strict=False))
