# SmolVLA, from a LeRobot checkpoint.
defaults: [_self_, shared/weights@_here_]
plugin: smolvla
checkpoint: null # a folder, or a Hugging Face id; null is lerobot/smolvla_libero for LIBERO data, else lerobot/smolvla_base
revision: null # a branch, tag or commit on the hub; null is the latest
num_steps: null # the number of flow steps; null is the checkpoint's, or what a quantized policy was made with
base: null # the backbone's config and tokenizer; null is the model that the checkpoint names
statistics: auto # whose statistics scale the state and actions: checkpoint, or dataset, which also admits a robot of another width in a set; auto is the checkpoint's, if it has any
absent_cameras: null # the cameras that the policy is to run without, such as [camera3]
