"""A checkpoint as data: its JSON files and its tensors, each fetched and read only on request."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from calib.base.errors import CalibError, shortlist
from calib.base.notices import warn
from calib.files import compact, fingerprints
from calib.files.arrays import BFLOAT16, StoredArray, index_safetensors
from calib.files.checksums import checksum_of_samples, remembered_checksum
from calib.files.model_folders import INDEX, WEIGHTS, open_model_folder
from calib.files.settings import read_settings
from calib.files.source import Subfolder
from calib.files.state_dicts import read_state_dict

_WRAPPERS = re.compile(
    r"^(module\.)+|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
T = TypeVar("T")


class Checkpoint:
    def __init__(self, location: str, revision: str | None = None, key: str = "model.checkpoint"):
        self.source = open_model_folder(location, revision, key)
        self.label = self.source.label
        self._used: set[str] = set()
        self._shards: dict[str, dict[str, StoredArray]] = {}
        self.compact = None
        """The manifest, if it is a compact policy."""
        if self.source.has(compact.MANIFEST):
            self.compact = compact.read_manifest(self.source.path(compact.MANIFEST))
            self._used.add(compact.MANIFEST)
        self.consulted: set[str] = set()
        """The tensors that were asked for so far."""
        self.attached: dict[str, str] = dict(self.compact.attached) if self.compact else {}
        """Pickled state dicts beside the weights, by the prefix that their tensors' names get."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shards": {}}  # They hold paths, and another machine has its own.

    @property
    def type(self) -> str | None:
        """What its `config.json` says that it is."""
        config = self.json("config.json") if self.has("config.json") else {}
        return config.get("model_type") or config.get("type")

    @property
    def has_weights(self) -> bool:
        return self.compact is not None or self.has(INDEX) or self.has(WEIGHTS)

    def base(self, given: str | None, named: str) -> "Checkpoint":
        """The second checkpoint that this one names for its backbone's small files."""
        own = [n for n in self.compact.files if n.startswith(compact.BASE)] if self.compact else []
        if own and given is None:
            given = str(min(map(self.path, own), key=lambda path: len(path.parts)).parent)
        return Checkpoint(given or named, key="model.base")

    def has(self, name: str) -> bool:
        """A compact policy has what its manifest lists, so that a lost file is missed."""
        return name in self.compact.files if self.compact else self.source.has(name)

    def path(self, name: str) -> Path:
        path = self.source.path(name)
        if self.compact and name in self.compact.files and name not in self._used:
            self.compact.require_intact({name: path})
        self._used.add(name)
        return path

    def small_files(self) -> dict[str, Path]:
        """The files used so far, but for those of the weights."""
        weights = {INDEX, WEIGHTS, *self._shards}
        return {name: self.path(name) for name in sorted(self._used - weights)}

    def json(self, name: str) -> dict[str, Any]:
        return read_settings(self.path(name), name, self.label)

    def config(
        self, model: str, *types: str, defaults: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """`config.json`, provided that it describes one of `types`."""
        config = self.json("config.json") if self.has("config.json") else None
        if config is None or self.type not in types:
            what = "has no config.json" if config is None else f"is a '{self.type}' checkpoint"
            raise CalibError(
                f"{self.label} {what}, and model={model} needs one of type '{types[0]}'. "
                "Correct model.checkpoint, or let model=auto choose the matching model."
            )
        config.update({k: v for k, v in (defaults or {}).items() if k not in config})
        return config

    @cached_property
    def weight_map(self) -> Mapping[str, str]:
        """Which file holds each tensor."""
        if self.compact:
            held = {name: record.file for name, record in self.compact.tensors.items()}
            return held | dict.fromkeys(self.compact.unread, "")
        if self.has(INDEX):
            return self.unwrapped(self.json(INDEX)["weight_map"])
        if not self.has(WEIGHTS):
            raise CalibError(
                f"{self.label} has no {WEIGHTS} and no {INDEX}. "
                "Download the weights, or export them as safetensors."
            )
        return dict.fromkeys(self._shard(WEIGHTS), WEIGHTS)

    def tensor(self, name: str) -> StoredArray:
        self.consulted.add(name)
        if self.compact and name in self.compact.unread:
            return compact.UnreadArray(Path(self.label), 0, BFLOAT16, self.compact.unread[name])
        prefix = name.partition(".")[0]
        file = (not self.compact and self.attached.get(prefix)) or self.weight_map.get(name)
        shard = self._shard(file, prefix) if file else {}
        if name not in shard:
            raise CalibError(
                f"{self.label} lacks the tensor {name}. Use a complete checkpoint of this model."
            )
        return (
            compact.as_listed(shard[name], self.compact.tensors[name])
            if self.compact
            else shard[name]
        )

    def names_under(self, path: str) -> list[str]:
        """The tensors of a module, which may lie in an attached file."""
        prefix = path.partition(".")[0]
        file = None if self.compact else self.attached.get(prefix)
        names = self._shard(file, prefix) if file else self.weight_map
        return [name for name in names if name.startswith(f"{path}.")]

    def first_of(self, *names: str) -> str:
        """The first of several spellings that the checkpoint uses; else the first, for errors."""
        return next((name for name in names if name in self.weight_map), names[0])

    def has_weights_on_disk(self) -> bool:
        """Whether reading its tensors would download nothing."""
        files = set(self.weight_map.values()) if self.compact or self.has(INDEX) else {WEIGHTS}
        wanted = filter(self.has, (*files, *self.attached.values()))
        return all(map(self.source.is_on_disk, wanted))

    def weight_bytes(self) -> int:
        """Of the files that hold its tensors."""
        files = filter(self.has, {*self.weight_map.values(), *self.attached.values()})
        return sum(self.source.path(file).stat().st_size for file in files)

    def fetch(self, prefixes: Iterable[str]) -> None:
        """Download and check the files that hold the tensors with these prefixes, and no others."""
        wanted = tuple(prefixes)
        for name in self.weight_map:
            if name.startswith(wanted):
                self.tensor(name)

    def _shard(self, file: str, prefix: str = "") -> dict[str, StoredArray]:
        if file not in self._shards and file in self.attached.values():
            held = self.unwrapped(read_state_dict(self.path(file)))
            self._shards[file] = {f"{prefix}.{name}": array for name, array in held.items()}
        elif file not in self._shards:
            self._shards[file] = self.unwrapped(index_safetensors(self.path(file)))
        return self._shards[file]

    def unwrapped(self, named: Mapping[str, T]) -> dict[str, T]:
        """Without the marks that compiling and distributed training leave in names."""
        plain = {_WRAPPERS.sub("", name): value for name, value in named.items()}
        if len(plain) < len(named):
            raise CalibError(
                f"{self.label} holds a tensor both with and without a wrapper's mark, such as "
                "_orig_mod. Save the model again, unwrapped."
            )
        return plain

    def describe(self) -> dict[str, Any]:
        """Checksums of the files used so far and, in a folder, of all that may hold its weights."""
        names = {*(() if self.source.commit else self._candidates()), *self._used}
        files = {name: remembered_checksum(self.source.path(name)) for name in sorted(names)}
        # A commit stands for the weights that were not read, but not for which folder's they are.
        folder = self.label if isinstance(self.source, Subfolder) else None
        unread = [self.source.commit, folder] if self.source.commit else []
        return {
            "location": self.label,
            "commit": self.source.commit,
            "fingerprint": fingerprints.fingerprint(files, *unread),
            "files": files,
        }

    def require_same(self, described: Mapping[str, Any]) -> None:
        """Refuse a checkpoint whose files are not the ones that `describe` saw."""
        seen, source = described["files"], self.source
        paths = {name: source.path(name) for name in seen if source.has(name)}
        unequal = [name for name, path in paths.items() if remembered_checksum(path) != seen[name]]
        sampled = [name for name in unequal if checksum_of_samples(paths[name]) == seen[name]]
        if changed := sorted({*(seen.keys() - paths.keys()), *unequal} - set(sampled)):
            raise CalibError(
                f"{self.label} is not the checkpoint that the set was made from "
                f"({described['location']}): they differ in {shortlist(changed)}. "
                "Give the original as checkpoint=PATH, or make the set again."
            )
        if source.commit and source.commit == described["commit"]:
            return
        if sampled:
            warn(
                f"An earlier calib recorded only samples of {shortlist(sampled)}. They match, but "
                "a change between them would not show. Make the set or policy again to be sure."
            )
        weights = {name for name in source.walk(depth=1) if name.endswith(".safetensors")}
        if unseen := sorted(weights - seen.keys()):
            warn(f"The set was made without {shortlist(unseen)}, so those could not be compared.")

    def _candidates(self) -> Iterator[str]:
        """The files that weights may be read from. A plugin may read some in its own way."""
        names = {n for n in self.source.walk(depth=1) if n.endswith((".safetensors", ".pt"))}
        if self.has(INDEX):
            names.update(self.json(INDEX)["weight_map"].values(), [INDEX])
        for name in names:
            with suppress(CalibError):  # A partial clone holds some shards as pointers or stubs.
                path = self.source.path(name)
                if name.endswith(".safetensors"):
                    index_safetensors(path)
                yield name
