# calib quantize model.checkpoint=CHECKPOINT dataset.path=DATASET type=Q4_0
defaults:
  - common
  - _self_
  - model: auto
  - dataset: auto
  - sampler: stratified # unless its keys set the size: 64 frames for a type, else 128
  - method: auto
  - simulator: null # also measure success, against the original

type: auto # W8A8 or a ggml type; auto is W8A8 with target=onnx, else Q4_0. With embeddings: a llama-quantize preset, export, or null for the matrix
bits: null # in place of type: mean bits per weight, scales included; each matrix gets its own type
size: null # in place of type: the most that the policy's folder may take, such as 150MB
recipe: null # in place of type: a file that maps tensors to types, such as a result's _recipe.json
parts: null # of vision, connector, language, head; null is the first three, and a large head
table: null # the token table's type; null is Q8_0, what suits size=, or F32 with type=F32 target=onnx
target: none # onnx, vla_cpp, checkpoint, llama_cpp, or a list of them
damping: 0.02 # of the mean input energy, for methods that use a Hessian; more trusts the set less

set: null # a ready set of observations in place of a dataset; or one of embeddings, for a GGUF file
holdout: null # a ready set of other episodes, for the quality report
holdout_frames: 64 # of the holdout that is built from the dataset; 0 builds none
seed: 42 # of the frames, their noise, and the gradients' projections
device: auto # cpu, cuda, cuda:N, mps; auto is a GPU that works, else the CPU
dtype: auto # bfloat16 or float32, for gradients and the report; auto reports in float32
batch_size: auto # frames computed together; auto is up to 16, or 4,096 tokens. Fewer take less memory
dry_run: false # show the plan and the size, and write nothing

feed: quantized # with embeddings: calibrate each layer on the quantized or the original ones' outputs
gguf: null # with embeddings: the unquantized language model, for families that calib does not export
llama_cpp: null # with embeddings: the folder of llama-quantize, if it is not on PATH
checkpoint: null # with embeddings: where the set's checkpoint is now, if it has moved
base: null # with embeddings: the same for model.base
attention: null # causal or bidirectional, for a .bin from the original script

name: null # null is <family or set>_<method>_<type>
output_dir: null # null is outputs/<name>-<hash of what determines the bytes>
cache_dir: null # for the steps' results; null is calib's cache folder
overwrite: false # true replaces a different result of this name

wandb:
  artifact: auto # of the compact policy: upload, reference, none; auto uploads up to 2 GB, else refers

hydra:
  callbacks:
    results:
      _target_: calib.cli.quantize.PlottedSweep
  help:
    template: |-
      calib quantize: turn a checkpoint into a compact policy, and measure what it lost.

        calib quantize model.checkpoint=C dataset.path=D target=onnx      a faster policy
        calib quantize model.checkpoint=C dataset.path=D type=Q4_0        a smaller one
        calib quantize model.checkpoint=C dataset.path=D simulator=metaworld target=vla_cpp
        calib quantize model.checkpoint=C dataset.path=D size=150MB
        calib quantize -m model.checkpoint=C dataset.path=D bits=2.5,3,4
        calib quantize set=EMBEDDINGS holdout=EMBEDDINGS        a GGUF file of the language model

      Groups (GROUP=OPTION):

      $GROUPS
      Keys (KEY=VALUE; docs/quantization.md explains them):

      $CONFIG
