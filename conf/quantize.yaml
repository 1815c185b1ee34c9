# calib quantize set=outputs/calibration holdout=outputs/holdout type=Q4_0
defaults:
  - launching
  - _self_

set: null
holdout: null # a set of other episodes, for the quality report
type: Q4_0 # a llama-quantize preset; null stops at the importance matrix; export only exports
method: compensated # compensated, imatrix, plain
feed: quantized # what each layer is calibrated on: the quantized or the original layers' outputs
damping: 0.02 # of the mean input energy; more trusts the set less

gguf: null # the unquantized language model, for families that calib does not export
llama_cpp: null # the folder of llama-quantize, if it is not on PATH
checkpoint: null # where the set's checkpoint is now, if it has moved
base: null # the same for model.base
attention: null # causal or bidirectional, for a .bin from the original script
device: auto

name: null # null is <set>_<method>_<type>
output_dir: null # null is outputs/<name>-<hash of what determines the bytes>
cache_dir: null # for the steps' results; null is calib's cache folder
overwrite: false

wandb:
  mode: auto # auto, online, offline, disabled
  entity: null
  project: null # null is $WANDB_PROJECT, or calib

hydra:
  callbacks:
    results:
      _target_: calib.cli.quantize.PlottedSweep
  help:
    template: |-
      calib quantize: turn a set into a GGUF file of the policy's language model.

        calib quantize set=SET holdout=SET type=Q4_0
        calib quantize -m set=SET holdout=SET type=Q4_0,Q5_0 method=plain,compensated

      Keys (KEY=VALUE; docs/quantization.md explains them):

      $CONFIG
