# RT-1's data in RLDS, at dataset.path.
defaults: [rlds]
name: fractal20220817_data
state: [observation/base_pose_tool_reached, observation/gripper_closed]
action: [action/world_vector, action/rotation_delta, action/gripper_closedness_action]
convention: fractal
