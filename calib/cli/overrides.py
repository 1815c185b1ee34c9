"""Makes what people type mean what they meant, where Hydra's grammar would misread it."""

import re
from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

_TEXT_KEYS = re.compile(
    r"(.*\.)?(path|checkpoint|base|revision|source|text_encoder|instruction|\w+_description"
    r"|output_dir|cache_dir|name|split|set|holdout|gguf|llama_cpp|entity|project)"
)
_INTERPOLATION = re.compile(r"\$\{(\w+[.:].*|seed|name|type|method)\}")
_PLAIN = re.compile(r"[A-Za-z_/.][\w/.-]*", re.ASCII)


def as_text(value: str) -> str:
    """A value that Hydra reads back as exactly this string."""
    if _PLAIN.fullmatch(value) and isinstance(_parse(value), str):
        return value
    return QuotedString(value.replace("${", r"\${"), Quote.single).with_quotes()


def protect_text(arguments: Sequence[str], sweeping: bool) -> list[str]:
    """Quote paths and sentences, which may hold `=`, `,`, `~`, digits alone or any script."""
    return [_protect(argument, sweeping) for argument in arguments]


def _protect(argument: str, sweeping: bool) -> str:
    key, equals, value = argument.partition("=")
    if not equals or key.startswith("-") or not _TEXT_KEYS.fullmatch(key.lstrip("+")):
        return argument
    is_quoted = value[:1] in ("'", '"') and value[-1] == value[0]
    is_interpolated = _INTERPOLATION.search(value) and not _exists(value)
    if value == "null" or ((is_quoted or is_interpolated) and _parse(value) is not None):
        return argument
    if sweeping and not _exists(value):
        return f"{key}={','.join(p if p == 'null' else as_text(p) for p in value.split(','))}"
    return f"{key}={as_text(value)}"


def _parse(value: str) -> object:
    try:
        return OverridesParser.create().parse_override(f"key={value}").value()
    except HydraException:
        return None


def _exists(value: str) -> bool:
    try:
        return Path(value).expanduser().exists()
    except (OSError, RuntimeError):
        return False
