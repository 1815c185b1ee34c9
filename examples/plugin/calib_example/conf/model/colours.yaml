# A toy model whose rows are the mean colours of a grid of cells.
plugin: colours
grid: 4 # cells along each side
