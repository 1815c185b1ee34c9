# LIBERO as LeRobot plays it.
defaults:
  - libero
  - _self_

episodes: 10
actions_per_chunk: checkpoint
suite_steps:
  libero_spatial: 280
scene_seed: 1000
reseed: true
image_size: 360
