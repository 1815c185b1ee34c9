# calib evaluate model.checkpoint=outputs/policy simulator=metaworld
defaults:
  - _self_
  - common
  - model: auto
  - simulator: null
  - dataset: auto
  - sampler: stratified

baseline: auto # a checkpoint to compare with; auto is a compact policy's original; null is none
baseline_model: auto # the baseline's plugin; auto goes by its files, never by the policy's plugin
baseline_options: null # {key: value}: model keys for the baseline alone
margin: 0.05 # the greatest loss that counts as no worse: of success rate, or as a share of the error
grippers: null # with a dataset, the action's dimensions that are grippers; null asks the dataset
include_calibration: false # true also scores the episodes that a compact policy was calibrated on
seed: 0 # of the policy's noise, and of the sampler
device: auto # such as cpu or cuda:1; auto is CUDA or Apple's GPU if one works, else the CPU
dtype: auto # bfloat16 or float32; auto is bfloat16 where the hardware has it
batch_size: auto # episodes or frames at a time
unpack: false # true expands a compact policy once, for the original's speed and memory
reuse: true # false repeats the episodes that were already played under the same conditions

name: null # null is <the checkpoint's run>_<simulator or dataset>
output_dir: null # null is outputs/<name>-<hash of what determines the result>
overwrite: false # true replaces a different result of this name

hydra:
  help:
    template: |-
      calib evaluate: measure a whole policy, alone or against a baseline.

        calib evaluate model.checkpoint=C simulator=metaworld      success by task
        calib evaluate model.checkpoint=C dataset.path=D           error against recorded actions
        calib evaluate -m model.checkpoint=A,B baseline=C simulator=metaworld

      Groups (GROUP=OPTION):

      $GROUPS
      Keys (KEY=VALUE; docs/evaluation.md explains them). Add simulator=NAME to see its own:

      $CONFIG
