# What a robot saw, as `calib serve record=DIR` saved it.
defaults: [auto]
plugin: recording
