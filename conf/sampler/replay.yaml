# Exactly the picks of an earlier set, to compare two models on the same frames.
plugin: replay
source: null # the set to repeat; it must be given
tasks: null # only these tasks: a text, a pattern such as '*drawer*', or a list; null is all
exclude_tasks: null # tasks to leave out, written likewise; null is none
only_episodes: null # only these episodes, counted from 0, such as [3,7,10-19]; null is all
