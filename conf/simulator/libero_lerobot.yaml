# LIBERO as LeRobot plays it. Set actions_per_chunk to the checkpoint's n_action_steps.
defaults:
  - libero
  - _self_

episodes: 10
suite_steps:
  libero_spatial: 280
scene_seed: 1000
reseed: true
image_size: 360
