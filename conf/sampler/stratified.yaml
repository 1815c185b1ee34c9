# Frames balanced over tasks and spread over episodes.
plugin: stratified
frames: null # exactly this many in all; -1 is all; null leaves the number to episodes and frames_per_episode
episodes: null # without frames: how many episodes; null is 10, a mixture's own quotas, or all of only_episodes; -1 is all
frames_per_episode: 16 # without frames: at most this many of each episode, evenly spaced from first to last; -1 is all
tasks: null # only these tasks: a text, a pattern such as '*drawer*', or a list; null is all
exclude_tasks: null # tasks to leave out, written likewise; null is none
only_episodes: null # only these episodes, counted from 0, such as [3,7,10-19]; null is all
part: all # which side of a split by episode: all, calibration, or holdout (a fifth of each task)
split_seed: 0 # the seed of that split, which seed does not change
