# This process.
plugin: local
