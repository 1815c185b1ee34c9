"""Tokenizers and chat templates, read from a checkpoint's files without transformers."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import Tokenizer

from calib.base.errors import CalibError, DamagedDataError
from calib.files.arrays import Array
from calib.files.cache import Recent
from calib.files.checkpoint import Checkpoint
from calib.files.documents import read_text

if TYPE_CHECKING:
    from jinja2 import Template


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint, folder: str = "", added: Sequence[str] = ()) -> None:
        self.path = checkpoint.path(f"{folder}tokenizer.json")
        try:
            self._tokenizer = Tokenizer.from_str(read_text(self.path))
        except Exception as error:  # The library raises nothing more specific.
            raise DamagedDataError(f"{self.path} is not a tokenizer ({error}).") from None
        self._recent: Recent[list[int]] = Recent(4)  # An episode repeats its prompt.
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.add_special_tokens(list(added))
        settings = f"{folder}tokenizer_config.json"
        self.settings = checkpoint.json(settings) if checkpoint.has(settings) else {}

    def encode(self, text: str, special: bool = False) -> Array:
        """`special` adds what the tokenizer puts around a text, such as BOS."""
        ids = self._recent.get(
            (text, special), lambda: self._tokenizer.encode(text, add_special_tokens=special).ids
        )
        return np.array(ids, np.int64)

    def id_of(self, token: str) -> int:
        found = self._tokenizer.token_to_id(token)
        if found is None:
            raise CalibError(f"{self.path} has no token {token}. Use this model's own tokenizer.")
        return int(found)

    def repeated(self, ids: Array, token: str, counts: Sequence[int]) -> Array:
        """The ids with each placeholder `token` repeated by its count."""
        places = np.flatnonzero(ids == self.id_of(token))
        if len(places) != len(counts):
            raise CalibError(
                f"The prompt has {len(places)} {token} tokens instead of {len(counts)}. "
                f"Remove {token} from the instruction."
            )
        repeats = np.ones(len(ids), np.int64)
        repeats[places] = counts
        return np.repeat(ids, repeats)


def own_vocabulary(checkpoint: Checkpoint) -> Vocabulary | None:
    """The checkpoint's own tokenizer, which only newer checkpoints bring."""
    folders = (f for f in ("tokenizer/", "") if checkpoint.has(f"{f}tokenizer.json"))
    return next((Vocabulary(checkpoint, folder) for folder in folders), None)


def read_chat_template(checkpoint: Checkpoint, default: str | None = None) -> str:
    if checkpoint.has("chat_template.jinja"):
        return read_text(checkpoint.path("chat_template.jinja"))
    for name in filter(checkpoint.has, ("chat_template.json", "tokenizer_config.json")):
        if isinstance(template := checkpoint.json(name).get("chat_template"), str):
            return template
    if default is None:
        raise CalibError(f"{checkpoint.label} has no chat template. Use a complete checkpoint.")
    return default


def render_chat(template: str, messages: Sequence[Mapping[str, Any]], answer: bool) -> str:
    """`answer` appends the opening of the assistant's turn."""
    from jinja2 import TemplateError

    try:
        return _compile(template).render(messages=messages, add_generation_prompt=answer)
    except TemplateError as error:
        raise DamagedDataError(f"The checkpoint's chat template fails: {error}.") from None


@lru_cache
def _compile(template: str) -> "Template":
    """A template comes with a checkpoint, so it runs in a sandbox."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    return environment.from_string(template)
