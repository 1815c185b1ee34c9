# Chains of keyframes: where the gripper changes, the arm stops, or the episode ends.
defaults: [stratified]
plugin: keyframe
frames_per_episode: -1 # without frames: at most this many samples of each episode, evenly spaced; -1 is all
method: heuristic # heuristic is PerAct's rule; fixed_interval and random give about 20 keyframes, and leave out shorter episodes
stopping_delta: 0.1 # the joint speed under which the arm is still; without recorded speeds it is relative (docs/samplers.md)
denoise: null # without a convention, smooth the gripper by a median over 5 steps; null is true if frames is given
augment_every: null # N also starts a chain at every Nth step; null starts one, at the first
