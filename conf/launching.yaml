# Hydra's own settings, for every app: it writes nothing for a single run, and leaves logging to calib.
defaults:
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none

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
