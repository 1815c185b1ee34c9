# SmolVLA's prefix: cameras, task and state.
defaults: [_self_, shared/weights@_here_]
plugin: smolvla
checkpoint: null # null is lerobot/smolvla_libero for LIBERO data, else lerobot/smolvla_base
revision: null # a branch, tag or commit on the hub; null is the latest
num_steps: null # steps of the flow or of diffusion; null is as many as the checkpoint says
base: null # the backbone's config and tokenizer; null is the model that the checkpoint names
statistics: auto # checkpoint, dataset; auto is the checkpoint's, if it has any
absent_cameras: null # those that the policy is to run without, such as [camera3]
