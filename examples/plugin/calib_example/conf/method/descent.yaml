# Coordinate descent on each matrix's output error, which comes back to every weight.
plugin: descent
passes: 2 # how often each weight is chosen again
