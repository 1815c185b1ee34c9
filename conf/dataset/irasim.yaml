# Bridge or RT-1 as JSON annotations and mp4 files.
defaults: [auto]
plugin: irasim
