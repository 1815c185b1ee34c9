# Any RLDS (TFDS) dataset. Cameras, state, action and instruction are found from its features.
defaults: [auto]
plugin: rlds
instruction_key: null # the stored key of the instruction; null tries the usual ones
aliases: {} # other names that a dataset's folder or its dataset_info.json may have
