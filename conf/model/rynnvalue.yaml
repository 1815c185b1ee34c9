# RynnValue, which predicts the time that is left from a history of frames.
defaults: [_self_, shared/weights@_here_]
plugin: rynnvalue
checkpoint: Alibaba-DAMO-Academy/RynnValue-4B # a folder, or a Hugging Face id
revision: null # a branch, tag or commit on the hub; null is the latest
num_steps: null # refused, since this family has no flow
layout: inference # inference, or training, which adds the answer and the targets
attention: auto # isolated value slots, or causal; auto is as config.json says, else isolated
history: 8 # in a set: how many evenly spaced frames a single step becomes
robot_description: null # such as "a Franka single-arm robot"; a checkpoint with use_meta needs this or the next, and gets these two on LIBERO and DROID
camera_description: null # such as "the main camera"
mismatch_rate: 0.1 # in training: the share of samples with another task's instruction
absent_cameras: null # cameras to run without; refused, since this family needs all of its own
