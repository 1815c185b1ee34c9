# What every command has.
defaults:
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none

threads: null # how many CPU threads compute; null is OMP_NUM_THREADS, or else one for each core

wandb: # Weights & Biases
  mode: auto # online, offline or disabled; auto obeys WANDB_MODE, and is otherwise online if you are logged in
  entity: null # the team or user; null is your default one
  project: null # null is $WANDB_PROJECT, or calib

# Hydra writes nothing for a single run, and leaves logging to calib.
hydra:
  job:
    name: calib
  run:
    dir: .
  output_subdir: null
  sweep:
    dir: outputs/sweeps/${now:%Y%m%d-%H%M%S-%f}
    subdir: ${hydra.job.num}
  callbacks:
    results:
      _target_: calib.cli.sweep.SweepTable
