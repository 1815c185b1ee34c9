# Episodes balanced over tasks, and evenly spaced frames from each.
plugin: stratified
episodes: null # null is 10, or a mixture's own quotas; -1 is all
frames_per_episode: 16 # -1 is all
part: all # all, calibration, holdout
split_seed: 0
