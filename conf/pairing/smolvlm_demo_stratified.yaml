# @package sampler
# Chosen automatically for the default run, which has to be quick on a laptop.
frames_per_episode: 3 # without frames: at most this many of each episode; -1 is all; 16 with any other model or dataset
