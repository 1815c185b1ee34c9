# calib quantize model.checkpoint=CHECKPOINT dataset.path=DATASET type=Q4_0
defaults:
  - common
  - _self_
  - model: auto
  - dataset: auto
  - sampler: stratified # unless its keys set the size: 64 frames for a type, else 128
  - method: auto
  - simulator: null # also measure success, against the original

type: auto # one type for every matrix, such as W8A8, Q4_0 or Q4_K (docs/types.md); auto is W8A8 with target=onnx, else Q4_0. With embeddings: a preset of llama-quantize, export for the unquantized file, or null for only the importance matrix
bits: null # in place of type: the mean bits per weight, scales included; each matrix gets its own type
size: null # in place of type: the most that the folder policy/ may take, such as 150MB
recipe: null # in place of type: a file that maps tensors to types, such as a result's _recipe.json
parts: null # which of [vision,connector,language,head] to round; null is the first three, and the head if it has a tenth of the weights (or, at W8A8, of the time)
table: null # the token table's type; null is Q8_0, but size= may choose another, and type=F32 target=onnx keeps F32
target: none # also write it for another runtime: onnx, vla_cpp, checkpoint, llama_cpp, or a list of them
damping: 0.02 # the share of the mean input energy that is added to the Hessian's diagonal; more trusts the frames less

set: null # a ready set of observations, in place of a dataset; or a set of embeddings, which gives a GGUF file of the language model
holdout: null # a ready set of other episodes, for the quality report
holdout_frames: 64 # how many frames of other episodes the report is measured on; 0 measures no error
seed: 42 # for the frames, their noise, and the gradients' projections
device: auto # such as cpu or cuda:1; auto is a GPU that works (CUDA, then Apple's MPS), else the CPU
dtype: auto # bfloat16 or float32, for the gradients, for calibrating types of under 5 bits, and for a whole policy's report; auto takes bfloat16 where the hardware has it, but reports in float32
batch_size: auto # frames computed together; auto is up to 16, or 4,096 tokens. Fewer take less memory, and give slightly different weights
dry_run: false # true shows the plan and the size, and writes no policy

feed: quantized # with embeddings: calibrate each layer on the outputs of the quantized layers before it; original takes the unquantized ones, and saves a pass
gguf: null # with embeddings: the unquantized language model, for families that calib does not export
llama_cpp: null # with embeddings: the folder of llama-quantize, if it is not on PATH
checkpoint: null # with embeddings: where the set's checkpoint is now, if it has moved
base: null # with embeddings: the same for model.base
attention: null # with embeddings: causal or bidirectional, for a .bin from ActQuant's script

name: null # the start of the files' names; null is <family or set>_<method>_<type>
output_dir: null # where the results go; null is outputs/<name>-<hash of the inputs and keys>
cache_dir: null # for the sets, the gradients and other intermediate results; null is in $CALIB_CACHE
overwrite: false # true replaces a different result of this name

wandb:
  artifact: auto # how the compact policy is logged: upload, reference or none; auto uploads one of up to 2 GB

hydra:
  callbacks:
    results:
      _target_: calib.cli.quantize.PlottedSweep
  help:
    template: |-
      calib quantize: make a policy faster or smaller, and measure what it lost.

        calib quantize model.checkpoint=C dataset.path=D target=onnx       a faster policy
        calib quantize model.checkpoint=C dataset.path=D size=150MB        a smaller one
        calib quantize -m model.checkpoint=C dataset.path=D bits=2.5,3,4   a sweep
        calib quantize set=EMBEDDINGS holdout=EMBEDDINGS                   a GGUF language model

      Add simulator=NAME to measure the success rate too.

      Groups (GROUP=OPTION):

      $GROUPS
      Keys (KEY=VALUE, or GROUP.KEY=VALUE). docs/quantization.md says how they work together:

      $CONFIG
