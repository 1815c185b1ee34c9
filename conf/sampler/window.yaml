# Runs of steps, for models that see several frames at once.
defaults: [stratified]
plugin: window
frames_per_episode: -1 # without frames: at most this many windows of each episode, evenly spaced; -1 is all
length: 8 # steps in a window
interval: 1 # distance between the steps of a window
stride: 1 # distance between the starts of windows
