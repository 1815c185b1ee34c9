# SmolVLA's prefix: cameras, task and state.
plugin: smolvla
checkpoint: lerobot/smolvla_base
revision: null
base: null # the backbone's config and tokenizer; null is the model that the checkpoint names
statistics: auto # auto, checkpoint, dataset
