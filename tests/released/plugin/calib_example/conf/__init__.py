"""One YAML file per option, in a folder named for its group."""
