# Chains of keyframes: where the gripper changes, the arm stops, or the episode ends.
defaults: [stratified]
plugin: keyframe
frames_per_episode: -1 # at most this many picks of an episode's chains, evenly spaced; -1 is all
method: heuristic # how keyframes are found: heuristic (PerAct's rule), fixed_interval or random
stopping_delta: 0.1 # the joint speed under which the arm is still; relative if none is recorded
denoise: null # smooth the gripper of data without a convention; null is true if frames is given
augment_every: null # N also starts a chain at every Nth step; null starts one, at the first
