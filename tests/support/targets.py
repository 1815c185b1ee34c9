"""Compact policies rounded to nearest, what targets make of them, and vla.cpp itself."""

import os
from typing import NamedTuple

import gguf
import numpy as np
import pytest

from calib.base import registry
from calib.base.runtime import Runtime
from calib.contracts.observation import Observation
from calib.policy.recognition import open_model
from calib.processing.robot import padded
from calib.quantize.policy.compact import CompactWriter, small_files
from calib.quantize.policy.recipe import Matrices
from calib.quantize.policy.rounding import add_nearest

PARTS = ("vision", "connector", "language", "head")


def model_at(path, **options):
    return open_model({"plugin": "auto", "checkpoint": str(path), **options})


def target(name):
    return registry.build("target", {"plugin": name})


def compacted(original, folder, types):
    """`types` names the matrices to round."""
    tensors, consulted = original.tensors, set(original.checkpoint.consulted)
    original.processor(next(iter(original.robots), None))
    read = {tensors.stored_name(name) for name, _ in original.network().named_parameters()}
    writer = CompactWriter(folder, tensors, types)
    add_nearest(list(types), writer, "cpu")
    plugin = type(original).__name__.lower()
    options = {"plugin": plugin, **original.options.identity()}
    writer.finish(small_files(original), read | consulted, options, {"seed": 7})
    return model_at(folder)


class Written(NamedTuple):
    original: object
    compact: object
    folder: object
    lines: list

    @property
    def file(self):
        (path,) = self.folder.glob("*.gguf")
        return path

    @property
    def packed(self):
        records = self.compact.checkpoint.compact.tensors.items()
        return {name: self.compact.checkpoint.tensor(name) for name, r in records if r.type}

    def policy(self):
        return self.compact.policy(Runtime())


def write(name, path, folder, kind="Q4_0", table="Q8_0", parts=PARTS, types=None, **options):
    """As the command does it. `types` is used without asking the target."""
    original, plugin = model_at(path, **options), target(name)
    plugin.check(original)
    if types is None:
        types = (
            Matrices(original, original.network(), parts, {name: plugin})
            .nearest_to(kind, table)
            .types
        )
    compact = compacted(model_at(path, **options), folder / "policy", types)
    (folder / name).mkdir()
    return Written(original, compact, folder / name, plugin.write(compact, original, folder / name))


def read_gguf(path):
    """Each key as its type and value, and the tensors."""
    reader = gguf.GGUFReader(path)
    fields = (field for field in reader.fields.values() if not field.name.startswith("GGUF."))
    keys = {field.name: [field.types[0].name, field.contents()] for field in fields}
    return keys, {tensor.name: tensor for tensor in reader.tensors}


def values_of(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)


needs_vla_cpp = pytest.mark.skipif(
    "VLA_LIBRARY" not in os.environ, reason="VLA_LIBRARY does not point to vla.cpp's library"
)


def in_vla_cpp(file, processor, observations, noises):
    """Its actions, called as docs/vla-cpp.md says. The images must have the file's size."""
    import vla_cpp

    chunks = []
    with vla_cpp.load(str(file)) as model:
        for observation, noise in zip(observations, noises, strict=True):
            inputs = processor.inputs(observation, noise)
            sample, is_groot = inputs.sample, file.stem == "gr00t_n1_7"
            ids, state = sample["input_ids"], sample.get("proprio")
            if state is None:
                state = padded(
                    sample["state"] if is_groot else observation.state, model.config.max_state_dim
                )
            else:
                ids = ids[: -len(sample["targets"])]
            pictures = [np.ascontiguousarray(picture) for picture in inputs.pictures]
            chunk = model.predict(pictures, ids, np.float32(state), noise)
            chunks.append(processor.actions(chunk, sample) if is_groot else chunk)
    return np.array(chunks)[..., : processor.action_width]


def show_difference(what, found, expected):
    """A figure of docs/vla-cpp.md, which pytest prints with -rP."""
    difference = np.abs(np.asarray(found) - expected)
    share = np.linalg.norm(difference) / np.linalg.norm(expected)
    rms = np.sqrt(np.mean(difference**2))
    print(f"{what}: {rms:.2g} rms, at most {difference.max():.2g}, {share:.2%}")


def square_observations(processor, side, count=3):
    random = np.random.default_rng(0)
    return [
        Observation(
            {
                name: random.integers(0, 256, (side, side, 3), np.uint8)
                for name in processor.cameras
            },
            random.uniform(-1, 1, processor.state_width),
            "open the drawer",
        )
        for _ in range(count)
    ]
