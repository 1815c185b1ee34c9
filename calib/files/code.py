"""The fingerprint of a plugin's code, so that editing it invalidates what it made."""

import ast
import sys
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.metadata import packages_distributions, version
from importlib.util import decode_source, find_spec
from pathlib import Path

from calib.files.checksums import remembered_checksum
from calib.files.fingerprints import fingerprint

_OWN_PLUGINS = "calib.plugins"
_INSTALLED = {"site-packages", "dist-packages"}
_SETTINGS = {".json", ".yaml", ".yml", ".toml"}
_ARRAYS = {".npy", ".npz", ".pt", ".safetensors"}
_distributions = cache(packages_distributions)


@cache
def fingerprint_code(plugin: type) -> str:
    """A hash of the modules of a class and its bases, and of what those import.

    Installed libraries count by their versions. calib's core, and the libraries of its own
    plugins, are left out, because calib's version stands for them. The hash depends on no path
    and no line ending. A class with no source file, as in a notebook, gets a random hash, so
    that no result is reused once the class is defined again.
    """
    sources: dict[str, str] = {}
    for base in plugin.__mro__:
        name, top = base.__module__, base.__module__.partition(".")[0]
        is_core = top == "calib" and not name.startswith(_OWN_PLUGINS)
        if is_core or (top in sys.stdlib_module_names and top != "__main__"):
            continue
        path = Path(getattr(sys.modules.get(name), "__file__", None) or "")
        if path.suffix == ".py" and path.is_file():
            _gather(name, path, sources)
        else:
            sources[base.__qualname__] = uuid.uuid4().hex
    return fingerprint(plugin.__qualname__, sources)


def _gather(name: str, path: Path, sources: dict[str, str]) -> None:
    """Add a module and its imports, which are parsed so that it does not matter which have run."""
    if name in sources:
        return
    sources[name] = decode_source(path.read_bytes())
    tree, parts = ast.parse(sources[name]), name.split(".")
    package = parts if path.stem == "__init__" else parts[:-1]
    root = path.parents[len(package)]
    is_built_in = name.startswith(_OWN_PLUGINS)
    if name != "__main__":  # The files that a script names are often its results.
        sources.update(_named_files(name, path.parent, tree))
    for imported in filter(None, (parts, *_imports(tree, package))):
        top = imported[0]
        if imported[:2] == _OWN_PLUGINS.split("."):
            _gather_under(_built_in_folder(), imported, 2, sources)
        elif is_built_in or top in sys.stdlib_module_names or top in ("calib", "__main__"):
            continue
        elif top == parts[0]:
            _gather_under(root, imported, 0, sources)
        elif _INSTALLED.isdisjoint((home := _home(top) or root).parts):
            _gather_under(home, imported, 0, sources)
        else:
            sources[f"{top}=="] = " ".join(sorted(map(version, _distributions().get(top, ()))))


def _gather_under(folder: Path, dotted: list[str], start: int, sources: dict[str, str]) -> None:
    """Importing a module also runs the `__init__.py` of each package that it lies in.

    `folder` stands for the first `start` parts of the dotted name.
    """
    for end in range(start + 1, len(dotted) + 1):
        place = folder.joinpath(*dotted[start:end])
        for file in filter(Path.is_file, (place / "__init__.py", place.with_suffix(".py"))):
            _gather(".".join(dotted[:end]), file, sources)


def _built_in_folder() -> Path:
    return Path(next(iter(import_module(_OWN_PLUGINS).__path__)))


def _home(top: str) -> Path | None:
    """The folder that a top-level module or package lies in. Nothing is imported to find it."""
    with suppress(ValueError):  # A module that was made by hand has no spec.
        if spec := find_spec(top):
            places = [*(spec.submodule_search_locations or ()), spec.origin]
            return Path(places[0]).parent if places[0] else None
    return None


def _named_files(module: str, folder: Path, tree: ast.AST) -> Iterator[tuple[str, str]]:
    """The settings and arrays that lie beside a module, and whose names are in its text."""
    texts = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    for file in filter(Path.is_file, (file for file in folder.iterdir() if file.name in texts)):
        if file.suffix in _SETTINGS:
            yield f"{module}/{file.name}", file.read_text("utf-8", "replace")
        elif file.suffix in _ARRAYS:
            yield f"{module}/{file.name}", remembered_checksum(file)


def _imports(tree: ast.AST, package: list[str]) -> Iterator[list[str]]:
    """Each dotted name that may be a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else []
            module = start + (node.module.split(".") if node.module else [])
            yield module
            yield from ([*module, alias.name] for alias in node.names)
