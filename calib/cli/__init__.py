"""The command line. Hydra stays here: the rest of calib takes typed objects."""
