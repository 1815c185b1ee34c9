# RynnValue: predicts the time left from a history of frames.
plugin: rynnvalue
checkpoint: Alibaba-DAMO-Academy/RynnValue-4B
revision: null
layout: inference # inference, training
attention: auto # isolated value slots, or causal; auto is as config.json says, else isolated
history: 8 # frames, when a pick has one step
robot_description: null # such as "a Franka single-arm robot"
camera_description: null # such as "the main camera"
mismatch_rate: 0.1 # in training: the share of samples with another task's instruction
