# @package _global_
# A small, widely spread set for a GGUF file. Run it again with sampler.part=holdout.
defaults:
  - override /format: safetensors

sampler:
  episodes: 32
  frames_per_episode: 4
  part: calibration
