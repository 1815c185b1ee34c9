"""The steps that both routes take while they hold the output folder."""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from calib.base.notices import log
from calib.files.documents import read_json
from calib.files.drafts import Draft
from calib.files.outputs import Outputs
from calib.files.publishing import require_space

Figures = dict[str, Any]


class Route(ABC):
    """Makes one quantized model, which is a compact policy or a GGUF file, with its reports."""

    def __init__(self, outputs: Outputs, name: str, model_name: str) -> None:
        """Reports are called `<name>_…`, and the model `model_name`. Taken names are refused."""
        self.outputs, self.name, self.path = outputs, name, outputs.folder / model_name
        self.figures, self.page = self.file("quality.json"), self.file("quality.html")
        self.is_made = self.check_place() and not outputs.overwrite
        outputs.require_free(self.figures.name, self.page.name)
        is_measured = self.is_made and outputs.is_current(self.figures.name)
        self.earlier: Figures = read_json(self.figures) if is_measured else {}
        """The figures that an earlier run measured for this same model."""

    @abstractmethod
    def check_place(self) -> bool:
        """Refuse what is in the model's way, and tell whether the model is there already."""

    @abstractmethod
    def round(self, draft: Draft, path: Path) -> None:
        """Write the model to `path` in the draft, continuing after what the draft holds."""

    @abstractmethod
    def measure(self, path: Path) -> Figures: ...

    def publish(self, path: Path) -> None:
        self.outputs.remove_companions(path.name)
        self.outputs.publish(path)

    def made_and_measured(self, draft_key: str) -> Figures:
        """A new model is measured in its draft, so that one which fails is never published."""
        if self.is_made:
            log.info("%s is up to date.", self.path)
            return self.measure(self.path)
        with self.outputs.drafting(self.path.name, draft_key) as draft:
            self.round(draft, path := draft.folder / self.path.name)
            figures = self.measure(path)
            self.publish(path)
        return figures

    def file(self, ending: str) -> Path:
        return self.outputs.folder / f"{self.name}_{ending}"

    def write_figures(self, figures: Figures) -> None:
        self.outputs.write(self.figures.name, json.dumps(figures, indent=2))


def require_room(*needs: tuple[Path, float]) -> None:
    """Each need is a draft's folder and the bytes that it will hold. What an earlier run left in
    it has its room already."""
    held = [sum(f.stat().st_size for f in folder.rglob("*") if f.is_file()) for folder, _ in needs]
    left = [(folder, max(0, size - own)) for (folder, size), own in zip(needs, held, strict=True)]
    require_space(left, "Quantizing", "Choose another output_dir or cache_dir.")
