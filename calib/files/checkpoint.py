"""A checkpoint as data: its JSON files and its tensors, each fetched and read only on request."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from calib.base.errors import CalibError, shortlist
from calib.base.notices import warn
from calib.files import fingerprints
from calib.files.arrays import StoredArray, index_safetensors
from calib.files.documents import read_json
from calib.files.source import open_source

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


class _MissingKeyError(CalibError, KeyError):
    __str__ = Exception.__str__


class _Settings(dict[str, Any]):
    """A JSON object in which a missing key is the user's problem, and is explained as such."""

    origin = ""

    def __missing__(self, key: str) -> Any:
        raise _MissingKeyError(
            f"{self.origin} lacks '{key}'. Use a complete checkpoint of this model."
        )


def _explaining(value: Any, origin: str) -> Any:
    if not isinstance(value, dict):
        return value
    settings = _Settings({key: _explaining(item, origin) for key, item in value.items()})
    settings.origin = origin
    return settings


class Checkpoint:
    def __init__(self, location: str, revision: str | None = None, key: str = "model.checkpoint"):
        self.source = open_source(location, revision, "model", key)
        self.label = self.source.label
        self._used: set[str] = set()
        self._shards: dict[str, dict[str, StoredArray]] = {}

    def has(self, name: str) -> bool:
        return self.source.has(name)

    def path(self, name: str) -> Path:
        path = self.source.path(name)
        self._used.add(name)
        return path

    def json(self, name: str) -> dict[str, Any]:
        settings: _Settings = _explaining(read_json(self.path(name)), f"{name} of {self.label}")
        return settings

    def config(
        self, model: str, *types: str, defaults: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """`config.json`, provided that it describes one of `types`."""
        config = self.json("config.json") if self.has("config.json") else None
        found = config and (config.get("model_type") or config.get("type"))
        if config is None or found not in types:
            what = "has no config.json" if config is None else f"is a '{found}' checkpoint"
            raise CalibError(
                f"{self.label} {what}, and model={model} needs one of type '{types[0]}'. "
                "Correct model.checkpoint, or choose the matching model (see `calib list`)."
            )
        config.update({k: v for k, v in (defaults or {}).items() if k not in config})
        return config

    @cached_property
    def weight_map(self) -> Mapping[str, str]:
        """Which file holds each tensor."""
        if self.has(_INDEX):
            return dict(self.json(_INDEX)["weight_map"])
        if not self.has(_WEIGHTS):
            raise CalibError(
                f"{self.label} has no {_WEIGHTS} and no {_INDEX}. "
                "Download the weights, or export them as safetensors."
            )
        return dict.fromkeys(self._shard(_WEIGHTS), _WEIGHTS)

    def tensor(self, name: str) -> StoredArray:
        shard = self._shard(self.weight_map[name]) if name in self.weight_map else {}
        if name not in shard:
            raise CalibError(
                f"{self.label} lacks the tensor {name}. Use a complete checkpoint of this model."
            )
        return shard[name]

    def first_of(self, *names: str) -> str:
        """The first of several spellings that the checkpoint uses; else the first, for errors."""
        return next((name for name in names if name in self.weight_map), names[0])

    def fetch(self, prefixes: Iterable[str]) -> None:
        """Download and check the files that hold the tensors with these prefixes, and no others."""
        wanted = tuple(prefixes)
        for name in self.weight_map:
            if name.startswith(wanted):
                self.tensor(name)

    def _shard(self, name: str) -> dict[str, StoredArray]:
        if name not in self._shards:
            self._shards[name] = index_safetensors(self.path(name))
        return self._shards[name]

    def describe(self) -> dict[str, Any]:
        """Fingerprints of the files used so far and, in a folder, of all its weight files."""
        names = set(self._used)
        if self.source.commit is None:
            names.update(
                n for n in self.source.walk(depth=1) if n.endswith((".safetensors", ".pt"))
            )
        files = {name: self._fingerprint(name) for name in sorted(names) if self._is_real(name)}
        return {
            "location": self.label,
            "commit": self.source.commit,
            "fingerprint": fingerprints.fingerprint(files),
            "files": files,
        }

    def require_same(self, described: Mapping[str, Any]) -> None:
        """Refuse a checkpoint whose files are not the ones that `describe` saw."""
        changed = [
            name
            for name, expected in described["files"].items()
            if not self.has(name) or self._fingerprint(name) != expected
        ]
        if changed:
            raise CalibError(
                f"{self.label} is not the checkpoint that the set was made from "
                f"({described['location']}): they differ in {shortlist(changed)}. "
                "Give the original as checkpoint=PATH, or make the set again."
            )
        weights = {name for name in self.source.walk(depth=1) if name.endswith(".safetensors")}
        unseen = sorted(weights - described["files"].keys())
        if unseen and self.source.commit != described["commit"]:
            warn(f"The set was made without {shortlist(unseen)}, so those could not be compared.")

    def _is_real(self, name: str) -> bool:
        """False for a shard that a partial clone holds only as a pointer or a stub."""
        try:
            self._shard_or_none(name)
        except CalibError:
            return False
        return True

    def _shard_or_none(self, name: str) -> dict[str, StoredArray] | None:
        path = self.source.path(name)
        return index_safetensors(path) if name.endswith(".safetensors") else None

    def _fingerprint(self, name: str) -> str:
        path = self.source.path(name)
        size = path.stat().st_size
        if size <= fingerprints.WHOLE_BYTES:
            return fingerprints.checksum(path)
        if not (shard := self._shard_or_none(name)):
            return fingerprints.sampled_checksum(path, fingerprints.spread(0, size, 256))
        spans = [(0, min(array.offset for array in shard.values()))]
        for array in shard.values():
            spans += fingerprints.spread(array.offset, array.nbytes, 3)
        return fingerprints.sampled_checksum(path, spans)
