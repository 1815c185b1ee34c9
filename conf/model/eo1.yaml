# EO-1, from a native or a LeRobot checkpoint.
defaults: [_self_, shared/weights@_here_]
plugin: eo1
checkpoint: IPEC-COMMUNITY/EO-1-3B # a folder, or a Hugging Face id
revision: null # a branch, tag or commit on the hub; null is the latest
num_steps: null # steps of the flow or of diffusion; null is as many as the checkpoint says
base: null # for a LeRobot checkpoint's tokenizer; null is the model that it names
robot: null # which of the checkpoint's robots; null is the only one, or the dataset's namesake
layout: inference # inference, training: whose prompt and resizing
flow_time: null # the action tokens' share of noise, 0 to 1; null draws one for each sample
statistics: auto # checkpoint, dataset; auto is the checkpoint's, if it has any
absent_cameras: null # cameras to run without; refused, since this family needs all of its own
