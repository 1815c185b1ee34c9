# The four LIBERO suites, at 10, 10, 10 and 30 episodes.
defaults: [mixture]
parts:
  - {dataset: libero_spatial, episodes: 10}
  - {dataset: libero_object, episodes: 10}
  - {dataset: libero_goal, episodes: 10}
  - {dataset: libero_10, episodes: 30}
