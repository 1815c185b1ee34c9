# Rounds with each column weighted by its input's energy, as llama.cpp does.
plugin: imatrix
