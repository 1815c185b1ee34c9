# GPTQ that is weighted by the action's gradients, and aims at the original's outputs.
plugin: action
