# Several datasets in one set, listed in dataset.parts.
defaults: [auto]
plugin: mixture
# Each part is a preset's name, a path, or {dataset: PRESET, episodes: QUOTA, any dataset key}.
parts: null
