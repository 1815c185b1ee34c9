"""The `wandb.*` keys."""

import os
from typing import Literal

from calib.base.options import Options

WANDB_SCHEME = "wandb://"


class TrackingOptions(Options):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    entity: str | None = None
    project: str | None = None
    artifact: Literal["auto", "upload", "reference", "none"] = "auto"

    @property
    def asked_mode(self) -> str:
        """The mode that the user chose, by key or by environment; else `auto`."""
        if self.mode != "auto":
            return self.mode
        chosen = os.environ.get("WANDB_MODE") or "auto"
        return {"dryrun": "offline", "run": "online"}.get(chosen, chosen)
