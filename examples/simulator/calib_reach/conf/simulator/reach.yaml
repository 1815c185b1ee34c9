# A toy world in which a white dot is steered onto a coloured one.
plugin: reach
tasks: null
episodes: 10
first_seed: 0
max_steps: 30
actions_per_chunk: null
instructions: null
cameras: null
blank_images: false
image_size: 64
tolerance: 0.15
