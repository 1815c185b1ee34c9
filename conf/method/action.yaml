# The final action stays what it was.
plugin: action
