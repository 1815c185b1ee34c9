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
