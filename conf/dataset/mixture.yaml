# Several datasets in one set, listed in dataset.parts.
defaults: [auto]
plugin: mixture
parts: null # a list of presets, paths or {dataset: PRESET, episodes: QUOTA, any dataset key}; the keys beside this one apply to every part
