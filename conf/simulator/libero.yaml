# LIBERO's suites, as OpenVLA's and OFT's script plays them. Needs the extra `libero`.
plugin: libero
suite: libero_spatial # or libero_object, libero_goal, libero_10, libero_90
assets: null # a clone of LIBERO, or its assets folder; null lets the package download them
tasks: null # names or glob patterns; null is the whole suite
episodes: 50 # how many of each task
first_seed: 0 # the number of each task's first initial state; there are 50
max_steps: null # after this many steps an episode has failed; null is as suite_steps says
suite_steps: # each suite's limit
  libero_spatial: 220
  libero_object: 280
  libero_goal: 300
  libero_10: 520
  libero_90: 400
actions_per_chunk: null # how many actions are played before the policy looks again; null is all; checkpoint is its n_action_steps, or at most 8 for a GR00T from NVIDIA's LIBERO checkpoint
instructions: null # {task: text}; null is LIBERO's own words
cameras: null # {policy's camera: image or wrist_image}, where their names differ
blank_images: false # a control: the policy sees only grey
model_options: # defaults for a model that has these keys; your own model.* keys outrank them
  center_crop: true
  jpeg: true
gripper: auto # auto is as the policy's family has it; openx is for any that gives 0 to 1, with 1 open

initial_states: true # false starts from a random reset, and not from the benchmark's states
wait_steps: 10 # before an episode, while objects settle
scene_seed: 0 # places the furniture, which an initial state leaves out
reseed: false # false seeds once for a task; true at each reset, with scene_seed plus the episode's
image_size: 256 # pixels along each side
resize_to: null # pixels along each side after Pillow's bilinear filter; null leaves them as drawn
