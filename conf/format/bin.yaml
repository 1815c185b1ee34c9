# The OPENVLA_CALIB file of ActQuant's script, in float32, with .npy files beside it.
plugin: bin
