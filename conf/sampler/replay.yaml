# Exactly the picks of an earlier set, to compare two models on the same frames.
plugin: replay
source: null
