"""A recipe as a file that people edit: a JSON object from each tensor's name to its type."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from calib.base.errors import CalibError, suggest
from calib.contracts.tensor_index import PARTS, Part
from calib.files.documents import parse_object, read_text
from calib.nn.blocks import TYPES
from calib.nn.network import Network
from calib.quantize.policy.recipe import Matrices, Recipe, Types, matrix_blocks

Asked = dict[str, str | None]
"""The types that a file asks for. None keeps a tensor as the checkpoint stores it."""


def recipe_text(matrices: Matrices, types: Types) -> str:
    asked = {name: types.get(name) for name in (*matrices.names, matrices.table)}
    return json.dumps(asked, indent=2) + "\n"


def read_recipe(path: Path, network: Network) -> Asked:
    if not path.is_file():
        raise CalibError(f"recipe={path} is no file. Give the _recipe.json of an earlier result.")
    text, known = read_text(path), {*matrix_blocks(network, PARTS), network.tensors.table}
    stated = parse_object(text, str(path))
    counts = Counter(name for name, _ in json.loads(text, object_pairs_hook=list))
    for name, count in counts.items():
        if count > 1:
            raise CalibError(f"{path} names {name} {count} times. Keep one.")
        if name not in known:
            raise CalibError(
                f"{path} names {name}, which is no matrix that can be quantized in this policy. "
                f"{suggest(name, known)}"
            )
    if not stated:
        raise CalibError(f"{path} names no tensor. Start from the _recipe.json of a result.")
    return {name: _type_in(path, name, value) for name, value in stated.items()}


def parts_named(asked: Asked, network: Network) -> list[Part]:
    return [part for part in PARTS if not asked.keys().isdisjoint(matrix_blocks(network, [part]))]


def as_asked(asked: Asked, matrices: Matrices, table: str | None) -> Recipe:
    """`table` is the token table's type, unless the recipe names it."""
    types = {name: kind for name, kind in ({matrices.table: table} | asked).items() if kind}
    for name, kind in types.items():
        if why := matrices.refusal(name, TYPES[kind]):
            raise CalibError(
                f"The recipe gives {name} the type {kind}: {why}. Give it another type, or null "
                "to keep it as it is."
            )
    left_out = {name: "kept: not in the recipe" for name in matrices.names if name not in asked}
    return Recipe(types, matrices.padding(types) | left_out)


def _type_in(path: Path, name: str, value: Any) -> str | None:
    kind = None if value is None else str(value).strip().upper()
    if kind is not None and kind not in TYPES:
        raise CalibError(f"{path} gives {name} the unknown type {value!r}. {suggest(kind, TYPES)}")
    return kind
