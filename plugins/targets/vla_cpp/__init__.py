"""The whole policy as one GGUF file for vla.cpp."""

import shutil
from pathlib import Path

from calib.base.options import Options
from calib.nn.blocks import BlockType
from calib.plugins.targets.vla_cpp.architecture import Architecture, refuse
from calib.plugins.targets.vla_cpp.flow import Pi0, Pi05, SmolVLA
from calib.plugins.targets.vla_cpp.groot import Groot
from calib.plugins.targets.vla_cpp.oft import OpenVLAOFT
from calib.plugins.targets.vla_cpp.writing import write_policy
from calib.plugins.targets.weights import Weights
from calib.policy.model import PolicyModel
from calib.quantize.target import Target

_BY_FAMILY = {kind.name: kind for kind in (SmolVLA, Pi0, Pi05, OpenVLAOFT)} | {"groot": Groot}


class VlaCpp(Target):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._described: dict[PolicyModel, Architecture] = {}

    def check(self, model: PolicyModel) -> None:
        self._architecture(model)

    def can_run(
        self, model: PolicyModel, name: str, shape: tuple[int, ...], kind: BlockType
    ) -> bool:
        return self._architecture(model).can_run(name, shape[-1], kind)

    def write(self, compact: PolicyModel, original: PolicyModel, folder: Path) -> list[str]:
        architecture = self._architecture(compact)
        file = f"{architecture.name}.gguf"
        version = write_policy(folder / file, architecture, Weights(compact, original))
        shutil.copyfile(compact.vocabulary.path, folder / "tokenizer.json")
        for name, text in architecture.files().items():
            (folder / name).write_text(text, "ascii")
        images = " ".join(f"--image CAMERA_{n + 1}.png" for n in range(architecture.pictures()))
        return [
            f"vla-cli --ckpt {{folder}}/{file} {images} --tokens IDS --state VALUES",
            f"It needs vla.cpp {version} or later. {architecture.call()}",
        ]

    def _architecture(self, model: PolicyModel) -> Architecture:
        if model.family not in _BY_FAMILY:
            refuse(model, f"it is a {model.family}, and calib writes only {', '.join(_BY_FAMILY)}")
        if model not in self._described:
            self._described[model] = _BY_FAMILY[model.family](model)
        return self._described[model]
