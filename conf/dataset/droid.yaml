# DROID in RLDS, at dataset.path.
defaults: [rlds]
name: droid
state: [observation/cartesian_position, observation/gripper_position]
action: [action_dict/cartesian_velocity, action_dict/gripper_position]
convention: droid
aliases: {droid: [droid_100, r2d2_faceblur]} # the 2 GB sample, and the name stored in it
