# Meta-World as LeRobot's own environment shows it, for checkpoints trained on its recordings.
defaults:
  - metaworld
  - _self_

first_seed: 1000
max_steps: 500
actions_per_chunk: checkpoint
instructions:
  button-press-topdown-v3: Press a button from the top
  drawer-open-v3: Open a drawer
  window-open-v3: Push and open a window
  push-v3: Push the puck to a goal
camera: corner2
camera_name: image
image_size: 480
shadows: true
corner2: lerobot
refresh_on_reset: false
