# @package sampler
# Chosen automatically for the default run, which has to be quick on a laptop.
frames_per_episode: 3
