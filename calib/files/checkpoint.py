"""A checkpoint as data: its JSON files and its tensors, each fetched and read only on request."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import filterfalse
from pathlib import Path
from typing import Any

from calib.base.errors import CalibError
from calib.files import adapters, compact
from calib.files.arrays import BFLOAT16, StoredArray
from calib.files.descriptions import ADAPTED, another_checkpoint, describe_files, require_same_files
from calib.files.documents import read_json
from calib.files.model_folders import open_model_folder
from calib.files.settings import read_settings
from calib.files.weight_files import (
    Entry,
    WeightFiles,
    lacking,
    require_no_quantizer,
    require_no_scales,
)

_CONFIG = "config.json"


class Checkpoint:
    """A model's files. Any LoRA is merged into its tensors as they are read."""

    def __init__(
        self,
        location: str,
        revision: str | None = None,
        key: str = "model.checkpoint",
        *,
        adapter_base: str | None = None,
        lora_alpha: float | None = None,
        ignore: Sequence[str] = (),
    ) -> None:
        self.source = open_model_folder(location, revision, key)
        self.label = self.source.label
        self.files = WeightFiles(self.source)
        self._adapter_base, self._lora_alpha, self._ignore = adapter_base, lora_alpha, ignore
        self._used: set[str] = set()
        self._tied: tuple[str, ...] = ()
        self._is_unquantized = False
        self._entries: dict[str, dict[str, Entry]] = {}
        self.compact = None
        """The manifest, if it is a compact policy."""
        if self.source.has(compact.MANIFEST):
            self.compact = compact.read_manifest(self.source.path(compact.MANIFEST))
            self._used.add(compact.MANIFEST)
        self.consulted: set[str] = set()
        """The tensors that were asked for so far."""
        self.attached: dict[str, str] = dict(self.compact.attached) if self.compact else {}
        """Pickled state dicts beside the weights, by the prefix that their tensors' names get."""
        self.lora_scales: dict[str, adapters.Scale] = {}
        """The scale of the LoRA in each attached file that has some to merge."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_entries": {}}

    @property
    def type(self) -> str | None:
        """The model's type, as its `config.json` names it."""
        config = self.json(_CONFIG) if self.has(_CONFIG) else {}
        return config.get("model_type") or config.get("type")

    @property
    def is_onnx(self) -> bool:
        return bool(self.compact and self.compact.onnx)

    @property
    def has_weights(self) -> bool:
        return bool(self.compact or self.files.first or self.adapter)

    def base(self, given: str | None, named: str) -> "Checkpoint":
        """The second checkpoint that this one names for its backbone's small files."""
        own = [n for n in self.compact.files if n.startswith(compact.BASE)] if self.compact else []
        if own and given is None:
            given = str(min(map(self.path, own), key=lambda path: len(path.parts)).parent)
        return Checkpoint(given or named, key="model.base")

    def has(self, name: str) -> bool:
        """A compact policy has what its manifest lists, so that a lost file is missed."""
        if self.compact:
            return name in self.compact.files
        return self.source.has(name) or bool(self._base_supplying(name))

    def path(self, name: str) -> Path:
        if name == _CONFIG and self.is_onnx and self.has(compact.MODEL_CONFIG):
            name = compact.MODEL_CONFIG
        if base := self._base_supplying(name):
            path = base.path(name)
        elif not self.source.has(name) and not self.files.first and self.adapter:
            raise CalibError(
                f"{self.label} is an adapter without the {name} of its training run. "
                "Put the run's processor files and statistics beside it, or give the run's folder."
            )
        else:
            path = self.source.path(name)
        if self.compact and name in self.compact.files and name not in self._used:
            self.compact.require_intact({name: path})
        self._used.add(name)
        return path

    def small_files(self) -> dict[str, Path]:
        """The files used so far, but for those of the weights."""
        return {name: self.path(name) for name in sorted(self._used - self.files.opened)}

    def json(self, name: str) -> dict[str, Any]:
        return read_settings(self.path(name), name, self.label)

    def config(
        self, model: str, *types: str, defaults: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """`config.json`, provided that it describes one of `types`."""
        config = self.json(_CONFIG) if self.has(_CONFIG) else None
        if config is None or self.type not in types:
            what = "has no config.json" if config is None else f"is a '{self.type}' checkpoint"
            raise CalibError(
                f"{self.label} {what}, and model={model} needs one of type '{types[0]}'. "
                "Correct model.checkpoint, or let model=auto choose the matching model."
            )
        config.update({k: v for k, v in (defaults or {}).items() if k not in config})
        return config

    def is_ignored(self, name: str) -> bool:
        """Whether `model.ignore` names this tensor or file, or what it lies in."""
        return any(name == n or name.startswith((f"{n}.", f"{n}/")) for n in self._ignore)

    @cached_property
    def adapter(self) -> adapters.Adapter | None:
        """The PEFT adapter that stands in for whole weights."""
        if self.compact:
            return None
        if self.files.first is None:
            return adapters.find_adapter(self.source, self.is_ignored)
        config = read_json(self.source.path(_CONFIG)) if self.source.has(_CONFIG) else {}
        has_base = self._adapter_base is not None
        return adapters.adapter_beside_weights(self.source, config, self.is_ignored, has_base)

    @cached_property
    def adapted(self) -> "Checkpoint | None":
        """The checkpoint that its adapter is applied to."""
        if self.adapter is None:
            return None
        settings = adapters.read_lora_settings(self.source.path(self.adapter.config))
        location = self._adapter_base or settings.base
        whose = f"{self.label} is an adapter for {location or 'a model that it does not name'}."
        fix = "Give the whole checkpoint that it was trained on as model.adapter_base=FOLDER."
        if location is None:
            raise CalibError(f"{whose} {fix}")
        try:
            revision = None if self._adapter_base or "@" in location else settings.revision
            # The base may be this very folder, whose adapter must not be applied twice.
            ignore = (*self._ignore, *adapters.FILES, self.adapter.weights)
            base = Checkpoint(location, revision, "model.adapter_base", ignore=ignore)
        except CalibError as error:
            raise CalibError(f"{error}\n{whose} {fix}") from None
        if base.compact or base.files.first is None:
            raise CalibError(f"{whose} That has no whole, unquantized weights. {fix}")
        if self.source.has(_CONFIG) and base.type not in (None, self.type):
            raise CalibError(f"{whose} That is a '{base.type}', and not a '{self.type}'. {fix}")
        return base

    def _base_supplying(self, name: str) -> "Checkpoint | None":
        """The adapter's base, if that supplies this file.

        transformers runs an adapter with its base's `config.json`, while LeRobot needs the run's.
        """
        if name != _CONFIG or self.source.has(name) or self.files.first or not self.adapted:
            return None
        is_supplied = self.adapted.has(name) and "model_type" in self.adapted.json(name)
        return self.adapted if is_supplied else None

    @cached_property
    def weight_map(self) -> Mapping[str, str]:
        """Which file holds each tensor."""
        return {name: entry.file for name, entry in self._entries_near("").items()}

    def tensor(self, name: str) -> StoredArray:
        self.consulted.add(name)
        if entry := self._entries_near(name).get(name):
            return entry.array()
        raise lacking(self.label, name)

    def names_under(self, path: str) -> list[str]:
        """The tensors of a module, which may lie in an attached file."""
        return [name for name in self._entries_near(path) if name.startswith(f"{path}.")]

    def first_of(self, *names: str) -> str:
        """The first of these names that the checkpoint has. If it has none, the very first."""
        return next((name for name in names if name in self.weight_map), names[0])

    def tie(self, *names: str) -> None:
        """Say that these are one tensor, of which a file may hold either name."""
        if names != self._tied and self.adapter:
            self._entries.pop("", None)
            vars(self).pop("weight_map", None)
        self._tied = names

    def require_unquantized(self) -> None:
        """Refuse what another tool has quantized, by its settings or by its tensors' names."""
        if self._is_unquantized or self.compact:
            return
        if self.adapted:
            self.adapted.require_unquantized()
        require_no_quantizer(self.label, self.json(_CONFIG) if self.source.has(_CONFIG) else {})
        require_no_scales(self.label, (n for n in self.weight_map if not self.is_ignored(n)))
        self._is_unquantized = True

    def has_weights_on_disk(self) -> bool:
        """Whether reading its tensors would download nothing."""
        is_here = all(map(self.source.is_on_disk, self.weight_files()))
        return is_here and (not self.adapted or self.adapted.has_weights_on_disk())

    def weight_bytes(self) -> int:
        """The total size of the files that hold its tensors."""
        files = (name for name in self.weight_files() if not name.endswith(".json"))
        own = sum(self.source.path(name).stat().st_size for name in files)
        return own + (self.adapted.weight_bytes() if self.adapted else 0)

    def weight_files(self) -> set[str]:
        """The names of the files that decide its tensors, without those of an adapter's base."""
        if self.compact:
            onnx = self.compact.onnx
            graphs = {onnx.weights, *onnx.graphs.values()} if onnx else set()
            return {record.file for record in self.compact.tensors.values()} | graphs
        names = set(self.adapter or {*self.files.names, adapters.CONFIG})
        return set(filter(self.source.has, names | set(self.attached.values())))

    def describe(self) -> dict[str, Any]:
        """Checksums of the files used so far and, in a folder, of all that may hold its weights."""
        adapted = self.adapted.describe() if self.adapted else None
        used = filter(self.source.has, self._used | self.files.opened)
        return describe_files(self.source, used, self._recorded_weights(), adapted)

    def require_same(self, described: Mapping[str, Any]) -> None:
        """Refuse a checkpoint whose files are not the ones that `describe` saw."""
        if bool(self.adapter) != (ADAPTED in described):
            raise another_checkpoint(self.label, described, "whether an adapter is applied")
        require_same_files(self.source, described, self._recorded_weights())
        if self.adapted:
            self.adapted.require_same(described[ADAPTED])

    def _recorded_weights(self) -> set[str]:
        """On the hub the commit stands for the shards, so their index need not be downloaded."""
        return set(filter(None, [self.files.first])) if self.source.commit else self.weight_files()

    def _entries_near(self, name: str) -> dict[str, Entry]:
        """All the tensors of the attached file that a name belongs to, or else of the model."""
        prefix = name.partition(".")[0]
        module = prefix if prefix in self.attached and not self.compact else ""
        if module not in self._entries:
            self._entries[module] = self._of_module(module) if module else self._of_model()
        return self._entries[module]

    def _of_module(self, module: str) -> dict[str, Entry]:
        saved = self.files.entries_of(self.attached[module])
        if scale := self.lora_scales.get(module):
            saved = adapters.with_lora({}, saved, scale, self.label)
        return {f"{module}.{name}": entry for name, entry in saved.items()}

    def _of_model(self) -> dict[str, Entry]:
        if self.compact:
            files = {name: record.file for name, record in self.compact.tensors.items()}
            files |= dict.fromkeys(self.compact.unread, "")
            return {n: Entry(file, partial(self._compact_array, n)) for n, file in files.items()}
        if self.adapter and self.adapted:
            saved = self.files.entries_of(self.adapter.weights)
            base = adapters.untied(self.adapted._entries_near(""), self._tied, saved)
            return adapters.with_lora(base, saved, self._scale(self.adapter.config), self.label)
        saved = self.files.entries()
        if any(map(adapters.is_factor, saved)):
            return adapters.with_lora({}, saved, self._scale(adapters.CONFIG), self.label)
        others = set(self.source.walk(depth=1)) - self.files.names
        adapters.require_no_stray_lora(self.source, sorted(filterfalse(self.is_ignored, others)))
        return saved

    def _compact_array(self, name: str) -> StoredArray:
        assert self.compact is not None
        if name in self.compact.unread:
            return compact.UnreadArray(Path(self.label), 0, BFLOAT16, self.compact.unread[name])
        record = self.compact.tensors[name]
        if record.file not in self._used:
            self.path(record.file)  # That verifies its checksum.
        return compact.as_listed(partial(self.files.array, record.file), name, record)

    def _scale(self, config: str) -> adapters.Scale:
        if self.source.has(config):
            return adapters.read_lora_settings(self.source.path(config)).scale
        if (alpha := self._lora_alpha) is None:
            raise CalibError(
                f"{self.label} holds LoRA that is not merged, and no {config} gives its scale. "
                "Put that file beside it, or give the training's alpha as model.lora_alpha=N."
            )
        return lambda layer, rank: alpha / rank
