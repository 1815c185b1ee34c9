# Raw LIBERO or robomimic HDF5 files.
defaults: [auto]
plugin: hdf5
drop_idle: false # leave out steps in which nothing is commanded
pairing: stored # stored; or next, which gives each observation the following row's action
