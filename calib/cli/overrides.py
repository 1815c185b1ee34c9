"""Makes what people type mean what they meant, where Hydra's grammar would misread it."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Glob, Quote, QuotedString, Sweep
from hydra.errors import HydraException

from calib.base.errors import CalibError
from calib.base.paths import user_path

_TEXT_KEYS = re.compile(
    r"(.*\.)?(path|checkpoint|base|revision|source|text_encoder|instruction|\w+_description"
    r"|output_dir|cache_dir|name|split|set|holdout|gguf|llama_cpp|entity|project"
    r"|baseline|recipe|prompt|record|assets|base_model|\w+_file)"
)
_TEXT_OR_LIST_KEYS = re.compile(r"sampler\.(tasks|exclude_tasks|only_episodes)")
_INTERPOLATION = re.compile(r"\$\{(\w+[.:].*|seed|name|type)\}")
_PLAIN = re.compile(r"[A-Za-z_/.][\w/.-]*", re.ASCII)


def as_text(value: str) -> str:
    """A value that Hydra reads back as exactly this string."""
    if _PLAIN.fullmatch(value) and isinstance(_parse(value), str):
        return value
    escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # Or OmegaConf would interpolate.
    return QuotedString(escaped, Quote.single).with_quotes()


def as_overrides(overrides: Sequence[str], keys: Mapping[str, Any]) -> list[str]:
    """The arguments of a call such as `calib.collect`, as Hydra's overrides.

    A dictionary sets the keys of a group, and its `plugin` chooses the group's option.
    """
    if not all(isinstance(override, str) for override in overrides):
        raise CalibError('Give each override as its own string, as in ("a=1", "b=2").')
    keywords = (f"{key}={_as_value(key, value)}" for key, value in _dotted(keys))
    return [*protect_text(overrides, sweeping=False), *keywords]


def _dotted(keys: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in keys.items():
        if isinstance(value, Mapping):
            yield from ((key if k == "plugin" else f"{key}.{k}", v) for k, v in value.items())
        else:
            yield key, value


def _as_value(key: str, value: object) -> str:
    if value is None:
        return "null"
    if isinstance(value, Real):
        return str(value).lower()
    if isinstance(value, str | os.PathLike):
        return as_text(os.fspath(value))
    if isinstance(value, Mapping):
        names = (re.sub(r"[\\()\[\]{}:=, ]", r"\\\g<0>", str(name)) for name in value)
        items = zip(names, value.values(), strict=True)
        return "{" + ",".join(f"{name}:{_as_value(key, item)}" for name, item in items) + "}"
    if isinstance(value, list | tuple | range):
        return "[" + ",".join(_as_value(key, item) for item in value) + "]"
    raise CalibError(
        f"{key} cannot be a {type(value).__name__}. "
        "Give text, a path, a number, a boolean, None, or a list or dictionary of those."
    )


def protect_text(arguments: Sequence[str], sweeping: bool) -> list[str]:
    """Quote paths and sentences, which may hold `=`, `,`, `~`, digits alone or any script."""
    return [_protect(argument, sweeping) for argument in arguments]


def _protect(argument: str, sweeping: bool) -> str:
    key, equals, value = argument.partition("=")
    is_text = _TEXT_KEYS.fullmatch(key.lstrip("+")) or (
        _TEXT_OR_LIST_KEYS.fullmatch(key.lstrip("+")) and not value.startswith("[")
    )
    if not equals or key.startswith("-") or not is_text:
        return argument
    is_quoted = value[:1] in ("'", '"') and value[-1] == value[0]
    is_interpolated = _INTERPOLATION.search(value) and not exists(value)
    if value == "null" or ((is_quoted or is_interpolated) and _parse(value) is not None):
        return argument
    if sweeping and not exists(value):
        return f"{key}={','.join(p if p == 'null' else as_text(p) for p in value.split(','))}"
    return f"{key}={as_text(value)}"


def values_of(value: str) -> list[str]:
    """The texts that an override's value stands for: several in a sweep, and none if null."""
    if value != "null" and exists(value):
        return [value]
    parsed = _parse(value)
    items = parsed.list if isinstance(parsed, ChoiceSweep) else [parsed]
    texts = (item.text if isinstance(item, QuotedString) else item for item in items)
    return [text.replace("\\${", "${") for text in texts if isinstance(text, str) and text]


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def swept_keys(arguments: Sequence[str]) -> set[str]:
    """The keys that a command line gives several values."""
    return {key_of(a) for a in arguments if isinstance(_parse(a.partition("=")[2]), Sweep | Glob)}


def _parse(value: str) -> object:
    try:
        return OverridesParser.create().parse_override(f"key={value}").value()
    except HydraException:
        return None


def exists(value: str) -> bool:
    try:
        return bool(value) and user_path(value).exists()
    except OSError:
        return False
