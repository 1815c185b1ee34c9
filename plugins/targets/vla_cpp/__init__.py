"""The whole policy as one GGUF file for vla.cpp."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
from gguf import GGUFValueType, GGUFWriter

from calib.base.errors import CalibError
from calib.base.options import Options
from calib.files.arrays import BFLOAT16, StoredArray
from calib.files.compact import PackedArray
from calib.files.publishing import require_space
from calib.nn.blocks import KEPT, BlockType, block_type
from calib.plugins.targets.vla_cpp.architecture import TABLE, Architecture, refuse
from calib.plugins.targets.vla_cpp.flow import Pi0, Pi05, SmolVLA
from calib.plugins.targets.vla_cpp.groot import Groot
from calib.plugins.targets.vla_cpp.inputs import ggml_rounding
from calib.plugins.targets.vla_cpp.oft import OpenVLAOFT
from calib.plugins.targets.weights import Weights
from calib.policy.model import PolicyModel
from calib.quantize.gguf_writer import GgufTensor, write_gguf
from calib.quantize.target import InputRounding, Target

_BY_FAMILY = {kind.name: kind for kind in (SmolVLA, Pi0, Pi05, OpenVLAOFT)} | {"groot": Groot}
_KEY_TYPES = {
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT64,
    np.float32: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
}


class VlaCpp(Target):
    rounds_inputs = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._described: dict[PolicyModel, Architecture] = {}

    def check(self, model: PolicyModel) -> None:
        self._architecture(model)

    def can_run(
        self, model: PolicyModel, name: str, shape: tuple[int, ...], kind: BlockType
    ) -> bool:
        return self._architecture(model).can_run(name, shape[-1], kind)

    def input_rounding(
        self, model: PolicyModel, name: str, kind: BlockType
    ) -> InputRounding | None:
        return ggml_rounding(kind) if name in self._architecture(model).names else None

    def write(self, compact: PolicyModel, original: PolicyModel, folder: Path) -> list[str]:
        architecture = self._architecture(compact)
        file = f"{architecture.name}.gguf"
        version = _write_file(folder / file, architecture, Weights(compact, original))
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


def _write_file(path: Path, architecture: Architecture, weights: Weights) -> str:
    """Write the file, and return the oldest release of vla.cpp that runs the file."""
    tensors = _tensors(architecture, weights)
    size = sum(tensor.nbytes for tensor in tensors.values())
    require_space([(path.parent, size)], "target=vla_cpp", "Choose another output_dir.")
    version = architecture.version(any(tensor.type not in KEPT for tensor in tensors.values()))
    own = {"architecture": architecture.name, **architecture.keys()}
    keys = {f"{architecture.name}.{key}": value for key, value in own.items()}
    keys["calib.vla_cpp_version"] = version
    keys["calib.provenance"] = json.dumps(weights.manifest.provenance)

    header = GGUFWriter(None, architecture.name)
    for key, value in keys.items():
        header.add_key_value(key, value, _KEY_TYPES[type(value)])
    write_gguf(path, header, tensors)
    return version


def _tensors(architecture: Architecture, weights: Weights) -> dict[str, GgufTensor]:
    tensors = {
        own: weights.for_gguf(name, _type_of(architecture, weights.stored(name), name))
        for name, own in architecture.names.items()
    }
    for own, values in architecture.computed(weights).items():
        tensors[own] = GgufTensor.of(values)
    for own in filter(architecture.can_widen, architecture.names.values()):
        # A padded matrix's spare columns are fed by rows of zeros, and the GELU of 0 is 0.
        for name in (own.replace("fc2.weight", f"fc1.{kind}") for kind in ("weight", "bias")):
            wider = (tensors[own].shape[1], *tensors[name].shape[1:])
            tensors[name] = replace(tensors[name], shape=wider)
    return tensors


def _type_of(architecture: Architecture, stored: StoredArray, name: str) -> str:
    is_table = architecture.names[name] == TABLE
    if isinstance(stored, PackedArray):
        if architecture.can_run(name, stored.shape[1], block_type(stored.kind)):
            return stored.kind
        if not is_table:
            raise CalibError(
                f"vla.cpp cannot run {name} as {stored.kind}. Quantize the original again with "
                "target=vla_cpp, which then chooses only types that it can."
            )
    return "BF16" if is_table or stored.dtype == BFLOAT16 else "F32"
