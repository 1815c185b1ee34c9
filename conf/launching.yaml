# Hydra's own settings, for both apps: it writes nothing for a single run, and leaves logging to calib.
defaults:
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none

hydra:
  run:
    dir: .
  output_subdir: null
  sweep:
    dir: outputs/sweeps/${now:%Y%m%d-%H%M%S-%f}
    subdir: ${hydra.job.num}
  callbacks:
    results:
      _target_: calib.cli.sweep.SweepResults
