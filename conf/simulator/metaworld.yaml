# Meta-World's tasks for a Sawyer arm, seen by one small camera. Needs the extra `metaworld`.
plugin: metaworld
tasks: null # names or glob patterns; null is every task that has an instruction
episodes: 10 # how many of each task
first_seed: 0 # the seed of each task's first episode; the next ones count up from it
max_steps: 160 # after this many steps an episode has failed
actions_per_chunk: null # how many actions are played before the policy looks again; null is all; checkpoint is its n_action_steps
instructions: null # {task: text}; four tasks have a default
instructions_file: null # the same as JSON, or LeRobot's metaworld_config.json
cameras: null # {policy's camera: simulator's camera}, where their names differ
blank_images: false # a control: the policy sees only grey

camera: free # or topview, corner, corner2, corner3, corner4, behindGripper, gripperPOV
camera_name: top # what the policy calls it
image_size: 128 # pixels along each side
shadows: false # whether shadows and reflections are drawn
lookat: [0, 0.76, 0.1] # the point that the free camera looks at
distance: 0.8 # of the free camera from that point, in metres
azimuth: 160 # of the free camera, in degrees
elevation: -45 # of the free camera, in degrees
corner2: metaworld # lerobot moves that camera closer, and turns its pictures upright
refresh_on_reset: true # false lets the first picture show an object where it was before
