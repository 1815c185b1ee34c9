# GR00T N1.7, from a native or a LeRobot checkpoint.
defaults: [_self_, shared/weights@_here_]
plugin: groot
checkpoint: nvidia/GR00T-N1.7-3B # a folder, or a Hugging Face id, which may end in a subfolder
revision: null # a branch, tag or commit on the hub; null is the latest
num_steps: null # the number of flow steps; null is the checkpoint's, or what a quantized policy was made with
embodiment: null # which of the checkpoint's robots, such as libero_sim; null is the only one
base: null # the backbone's config and tokenizer; null is the gated model that the checkpoint names
base_model: null # for a LeRobot checkpoint: the native one whose config.json gives the sizes; null is its base_model_path
sizes: null # those sizes, as a set or a compact policy records them
absent_cameras: null # the cameras that the policy is to run without, such as [camera3]
