# @package _global_
# Clips with end-effector motion, for action-conditioned world models such as Cosmos.
defaults:
  - override /format: safetensors
  - override /sampler: window

model:
  plugin: video_clip
  size: [256, 320] # of the frames: height, width
  normalize: false # true gives floats in [-1, 1]
  accumulate: false # true measures each motion from the first frame, and false from the frame before
  scale: [20, 20, 20, 20, 20, 20, 1] # multiplies the move, the turn and the gripper
  camera: null # null is the main one; random draws one per clip from dataset.cameras
  text_embedding: false # true adds text_embedding, the T5 embedding in <n>.pickle beside an annotation
