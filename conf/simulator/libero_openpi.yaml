# LIBERO as openpi's script plays it, for pi0 and pi0.5.
defaults:
  - libero
  - _self_

actions_per_chunk: 5
scene_seed: 7
resize_to: 224
