# The original script's OPENVLA_CALIB file in float32, with .npy files beside it.
plugin: bin
