# EO-1, from a native or a LeRobot checkpoint.
defaults: [_self_, shared/weights@_here_]
plugin: eo1
checkpoint: IPEC-COMMUNITY/EO-1-3B # a folder, or a Hugging Face id
revision: null # a branch, tag or commit on the hub; null is the latest
num_steps: null # the number of flow steps; null is the checkpoint's, or what a quantized policy was made with
base: null # for a LeRobot checkpoint's tokenizer; null is the model that it names
robot: null # which of the checkpoint's robots; null is the only one, or the dataset's namesake
layout: inference # inference or training, which differ in the system text, the resizing and the closing tokens
flow_time: null # in a set: the action tokens' share of noise, 0 to 1; null draws one for each sample
statistics: auto # whose statistics scale the state and actions: checkpoint or dataset; auto is the checkpoint's, if it has any
absent_cameras: null # cameras to run without; refused, since this family needs all of its own
