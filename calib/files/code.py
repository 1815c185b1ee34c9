"""The fingerprint of a plugin's code, so that editing it invalidates what it made."""

import ast
import inspect
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import decode_source
from pathlib import Path
from types import CodeType

from calib.files.fingerprints import fingerprint

_OWN_PLUGINS = "calib.plugins"


@cache
def fingerprint_code(plugin: type) -> str:
    """A hash of the modules of a class and its bases, and of what they import from their package.

    calib's core and other libraries are left out: their versions stand for them. It depends on
    no path and no line ending. A class with no file, as in a notebook, counts by its bytecode.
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
            sources[base.__qualname__] = fingerprint(list(_members(base)))
    return fingerprint(plugin.__qualname__, sorted(sources.values()))


def _gather(name: str, path: Path, sources: dict[str, str]) -> None:
    """Imports are read from the text, so that it does not matter which have run so far."""
    if name in sources:
        return
    sources[name] = decode_source(path.read_bytes())
    package = name.split(".") if path.stem == "__init__" else name.split(".")[:-1]
    own = _OWN_PLUGINS.split(".") if name.startswith(_OWN_PLUGINS) else package[:1]
    root = path.parents[len(package) - len(own)]
    if not own and root.name in ("site-packages", "dist-packages"):
        return  # The neighbours of a lone installed module are other people's.
    for imported in _imports(sources[name], package):
        # A lone module may import any neighbour, which in a checkout includes calib itself.
        is_own = imported[: len(own)] == own if own else imported[:1] != ["calib"]
        if is_own:
            place = root.joinpath(*imported[len(own) :])
            for file in (place / "__init__.py", place.with_suffix(".py")):
                if root in file.parents and file.is_file():
                    _gather(".".join(imported), file, sources)


def _imports(source: str, package: list[str]) -> Iterator[list[str]]:
    """Each dotted name that may be a module."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else []
            module = start + (node.module.split(".") if node.module else [])
            yield module
            yield from ([*module, alias.name] for alias in node.names)


def _members(plugin: type) -> Iterator[object]:
    for name, member in vars(plugin).items():
        function = getattr(member, "fget", None) or getattr(member, "func", member)
        if code := getattr(inspect.unwrap(function), "__code__", None):
            yield name, _bytecode(code)
        elif isinstance(member, str | int | float) and not name.startswith("__"):
            yield name, member


def _bytecode(value: object) -> object:
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [_bytecode(item) for item in value.co_consts]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)
