# Runs of steps, for models that see several frames at once.
defaults: [stratified]
plugin: window
frames_per_episode: -1
length: 8
interval: 1 # between the steps of a window
stride: 1 # between the starts of windows
