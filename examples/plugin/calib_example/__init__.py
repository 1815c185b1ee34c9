"""A dataset, a sampler, a format and two models for calib, in a package of their own."""
