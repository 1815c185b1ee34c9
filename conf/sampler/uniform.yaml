# A fixed number of frames, spread evenly over the whole dataset.
plugin: uniform
frames: 160 # -1 is all
part: all # all, calibration, holdout
split_seed: 0
