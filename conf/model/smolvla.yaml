# SmolVLA's prefix: cameras, task and state.
plugin: smolvla
checkpoint: null # null is lerobot/smolvla_libero for LIBERO data, else lerobot/smolvla_base
revision: null
base: null # the backbone's config and tokenizer; null is the model that the checkpoint names
statistics: auto # auto, checkpoint, dataset
