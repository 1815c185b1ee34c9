"""A simulator for calib, from outside its package."""
