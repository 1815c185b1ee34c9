# python -m calib model=openvla dataset=libero_spatial
defaults:
  - _self_
  - launching
  # A later group may change an earlier one's default: video_clip chooses safetensors.
  - executor: local
  - format: bin
  - sampler: stratified
  - dataset: demo
  - model: smolvlm
  - optional pairing: ${model}_${dataset}_${sampler}
  - experiment: null

name: null # the files' stem; null is <model>_<dataset>_<sampler>
output_dir: null # null is outputs/<name>-<hash of what determines the bytes>
seed: 42
content: embeddings # embeddings, or observations: raw pictures, state and actions
targets_only: false
dry_run: false
overwrite: false
device: auto
dtype: auto # auto, bfloat16, float32
batch_size: auto

sampler: # the filters that every sampler takes, also one whose own file does not list them
  tasks: null
  exclude_tasks: null
  only_episodes: null

wandb:
  mode: auto # auto, online, offline, disabled
  entity: null
  project: null # null is $WANDB_PROJECT, or calib
  artifact: auto # auto, upload, reference, none

hydra:
  help:
    template: |-
      calib: exact calibration sets for quantizing vision-language-action models.

        calib [KEY=VALUE...] [-m]                   build a set; -m sweeps over a,b,c
        calib list                                  describe the options of each group
        calib inspect SET [--json]                  summarise a set, a dataset or a checkpoint
        calib verify SET                            check a set's files
        calib convert SET OUT_DIR --format NAME     change the format
        calib merge SET... --output OUT_DIR         join sets
        calib push SET                              upload to W&B
        calib pull ENTITY/PROJECT/NAME:ALIAS DIR    download from W&B
        calib quantize set=SET [holdout=SET]        make a GGUF file, with a quality report
        calib evaluate model.checkpoint=C ...       measure a policy, in a simulator or on a dataset

      Example: calib model=openvla dataset=libero_spatial sampler.episodes=20
      The original script's flags (--vla_path, --dataset_name, ...) work too.

      Groups (GROUP=OPTION):

      $GROUPS
      Keys (KEY=VALUE). Add --help to any command to see those of its groups:

      $CONFIG
