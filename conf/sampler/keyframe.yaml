# Chains of keyframes: where the gripper changes, the arm stops, or the episode ends.
defaults: [stratified]
plugin: keyframe
frames_per_episode: -1
method: heuristic # heuristic, fixed_interval, random
stopping_delta: 0.1
augment_every: null # N also starts a chain at every Nth step
