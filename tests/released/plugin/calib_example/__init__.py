"""A model and a sampler for calib, in a package of their own."""
