# A small synthetic pick-and-place scene, generated on first use.
defaults: [rlds]
plugin: demo
convention: libero
