# @package _global_
# ActQuant's recipe for pi0.5: every frame of 60 episodes from the four LIBERO suites.
defaults:
  - override /model: pi05
  - override /dataset: libero_all
  - override /format: actquant

sampler:
  frames_per_episode: -1
