# calib evaluate model.checkpoint=outputs/policy simulator=metaworld
defaults:
  - _self_
  - common
  - model: auto
  - simulator: null
  - dataset: auto
  - sampler: stratified

baseline: auto # a checkpoint to compare with; auto is a quantized policy's original; null is none
baseline_model: auto # the baseline's plugin; auto goes by its files, never by the policy's plugin
baseline_options: null # {key: value}: model keys for the baseline alone
margin: 0.05 # the greatest loss that counts as no worse: 0.05 is 5 points of success, or 5% of the error
grippers: null # with a dataset: the action's dimensions that are grippers, such as [6]; null goes by its convention or names
include_calibration: false # true also scores the episodes that a quantized policy was calibrated on
seed: 0 # for the policy's noise, and for the sampler
device: auto # such as cpu or cuda:1; auto is a GPU that works (CUDA, then Apple's MPS), else the CPU, where an ONNX policy always runs
dtype: auto # bfloat16 or float32, in PyTorch; auto is bfloat16 where the hardware has it
batch_size: auto # episodes or frames at a time; auto is 10 on a CPU, and 16 on a GPU; an ONNX policy plays at most 2 episodes at a time
unpack: false # true expands a compact policy once, for the original's speed and memory
reuse: true # false repeats the episodes that were already played under the same conditions

name: null # the start of the files' names; null is <the checkpoint's run>_<simulator or dataset>
output_dir: null # where the results go; null is outputs/<name>-<hash of the inputs and keys>
overwrite: false # true replaces a different result of this name

hydra:
  help:
    template: |-
      calib evaluate: measure a whole policy, alone or against a baseline.

        calib evaluate model.checkpoint=C simulator=metaworld      success by task
        calib evaluate model.checkpoint=C dataset.path=D           error against recorded actions
        calib evaluate -m model.checkpoint=A,B baseline=C simulator=metaworld

      Groups (GROUP=OPTION). In place of dataset=mixture, sweep over its datasets:

      $GROUPS
      Keys (KEY=VALUE, or GROUP.KEY=VALUE). docs/evaluation.md explains the verdicts:

      $CONFIG
