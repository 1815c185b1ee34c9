# LIBERO as Isaac-GR00T plays it: random starts, and longer.
defaults:
  - libero
  - _self_

episodes: 20
max_steps: 720
actions_per_chunk: 8
initial_states: false
wait_steps: 0
reseed: true
