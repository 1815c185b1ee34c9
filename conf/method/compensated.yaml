# GPTQ, which minimises the error of each matrix's outputs.
plugin: compensated
