# RLBench demos, with one arm or two.
defaults: [auto]
plugin: rlbench
