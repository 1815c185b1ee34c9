"""Lets Hydra parse and merge calib's own YAML files once, instead of for each of a thousand jobs.

Hydra still resolves the groups, applies the overrides, and reads anyone else's files every time.
"""

import pickle
from itertools import takewhile

from hydra._internal import defaults_list
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType

_UNCHANGING = {"pkg://calib.conf", "pkg://hydra.conf", "structured://"}


def remember_own_files():
    load, merge = ConfigRepository.load_config, ConfigLoaderImpl._compose_config_from_defaults_list
    choices, pickles = defaults_list._create_interpolation_map, {}

    def copy_of(key, make):
        if key not in pickles:
            pickles[key] = pickle.dumps(make())
        return pickle.loads(pickles[key])

    def load_once(self, config_path):
        source = self._find_object_source(config_path, ObjectType.CONFIG)
        if source is None or source.full_path() not in _UNCHANGING:
            return load(self, config_path)
        return copy_of((source.provider, config_path), lambda: load(self, config_path))

    def merge_once(self, defaults, repo):
        def all_files():
            hydras = list(takewhile(lambda entry: entry.config_path.startswith("hydra/"), defaults))
            config = if_unchanging(hydras, lambda: merge(self, hydras, repo))
            config.merge_with(merge(self, defaults[len(hydras) :], repo))
            return config

        def if_unchanging(entries, make):
            sources = (repo.load_config(entry.config_path).path for entry in entries)
            return copy_of(repr(entries), make) if set(sources) <= _UNCHANGING else make()

        return if_unchanging(defaults, all_files)

    def choices_if_needed(overrides, entries, self_added):
        is_needed = any(entry.is_interpolation() for entry in entries)
        return choices(overrides, entries, self_added) if is_needed else None

    ConfigStore.__deepcopy__ = lambda self, memo: self  # Composing only reads it.
    defaults_list._create_interpolation_map = choices_if_needed
    ConfigRepository.load_config = load_once
    ConfigLoaderImpl._compose_config_from_defaults_list = merge_once
