# The last usable step of each episode.
defaults: [stratified]
plugin: last
