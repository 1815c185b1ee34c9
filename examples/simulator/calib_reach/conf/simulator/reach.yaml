# A toy world in which a white dot is steered onto a coloured one.
plugin: reach
tasks: null # names or glob patterns; null is every task
episodes: 10 # of each task
first_seed: 0 # of each task's first episode; the next ones count up from it
max_steps: 30 # after this many steps an episode has failed
actions_per_chunk: null # how many are executed before the policy looks again; null is all
instructions: null # {task: text}; null is the simulator's own
cameras: null # {policy's camera: simulator's camera}; null matches them by name
blank_images: false # a control: the policy sees only grey
image_size: 64 # pixels along each side
tolerance: 0.15 # how near to its target the dot must come
