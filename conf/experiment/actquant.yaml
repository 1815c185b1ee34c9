# @package _global_
# ActQuant's recipe for OpenVLA-OFT: every frame of 60 episodes from the four LIBERO suites.
defaults:
  - override /model: openvla_oft
  - override /dataset: libero_all
  - override /format: actquant

sampler:
  frames_per_episode: -1
