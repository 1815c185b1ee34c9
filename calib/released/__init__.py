"""The one place for names that a release promised, and whose code has moved since.

Nothing in calib uses them. Each old path imports as the module that now holds its names.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "calib.checkpoint": "calib.files.checkpoint",
    "calib.datasets": "calib.released.datasets",
    "calib.errors": "calib.base.errors",
    "calib.executors.executor": "calib.job.executor",
    "calib.executors.local": "calib.job.executor",
    "calib.executors.ray": "calib.job.ray",
    "calib.job.production": "calib.released.production",
    "calib.kernels": "calib.nn.kernels",
    "calib.limits": "calib.base.limits",
    "calib.notices": "calib.base.notices",
    "calib.options": "calib.base.options",
    "calib.plugins.models.common.decoder": "calib.released.decoder",
    "calib.plugins.models.common.letterbox": "calib.nn.letterbox",
    "calib.plugins.models.common.needs": "calib.policy.needs",
    "calib.plugins.models.common.normalization": "calib.processing.normalization",
    "calib.plugins.models.common.qwen_grid": "calib.processing.qwen_images",
    "calib.plugins.models.common.qwen_vision": "calib.nn.qwen_vision",
    "calib.plugins.models.common.rotations": "calib.processing.rotations",
    "calib.plugins.models.common.statistics": "calib.policy.statistics",
    "calib.plugins.models.common.text": "calib.processing.text",
    "calib.plugins.models.common.weights": "calib.released.weights",
    "calib.quantize.compensate": "calib.quantize.language.compensate",
    "calib.quantize.export": "calib.quantize.language.export",
    "calib.quantize.gguf_file": "calib.quantize.language.gguf_file",
    "calib.quantize.imatrix": "calib.quantize.language.imatrix",
    "calib.quantize.llama_cpp": "calib.quantize.language.llama_cpp",
    "calib.quantize.page": "calib.quantize.language.page",
    "calib.quantize.pipeline": "calib.quantize.language.pipeline",
    "calib.quantize.quality": "calib.quantize.language.quality",
    "calib.quantize.vocabulary": "calib.quantize.language.vocabulary",
    "calib.registry": "calib.base.registry",
    "calib.runtime": "calib.base.runtime",
    "calib.terminal": "calib.base.terminal",
}
_PACKAGES = ("calib.executors", "calib.plugins.models.common")
"""These stay empty packages, since `from PACKAGE import MODULE` goes by the package's own name."""


class _Importer:
    """A finder and loader, as `importlib` defines them."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in (*MOVED, *_PACKAGES):
            return None
        return ModuleSpec(name, self, is_package=name in _PACKAGES)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in MOVED:
            sys.modules[module.__name__] = import_module(MOVED[module.__name__])


def keep_old_paths() -> None:
    sys.meta_path.insert(0, _Importer())
    import_module("calib.errors")  # `import calib` alone made this one an attribute.
