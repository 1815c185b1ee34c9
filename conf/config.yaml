# python -m calib model=openvla dataset=libero_spatial
defaults:
  - common
  - _self_
  # A later group may change an earlier one's default: video_clip chooses safetensors.
  - executor: local
  - format: bin
  - sampler: stratified
  - dataset: demo
  - model: smolvlm
  - optional pairing: ${model}_${dataset}_${sampler}
  - experiment: null

name: null # the files' stem; null is <model>_<dataset>_<sampler>, and any sampler.part; the files name an `auto`
output_dir: null # where the set goes; null is outputs/<name>-<hash of what determines the bytes>
seed: 42 # for sampling and for any noise
content: embeddings # embeddings, or observations: a policy's raw pictures, state and actions
targets_only: false # true gives the same samples without embeddings, and needs no weights
dry_run: false # true prints the plan and its size on disk, and makes nothing
overwrite: false # true replaces a different set of this name, or makes the same one again
device: auto # such as cpu or cuda:1; auto is CUDA or Apple's MPS if it works, else the CPU
dtype: auto # bfloat16 or float32; auto is bfloat16 where the hardware has it
batch_size: auto # frames at a time; auto is 1 on a CPU, and on a GPU 16 or as many as fit

# The filters that every sampler takes, also one whose own file does not list them.
sampler:
  tasks: null # only these tasks: a text, a pattern such as '*drawer*', or a list; null is all
  exclude_tasks: null # tasks to leave out, written likewise; null is none
  only_episodes: null # only these episodes, counted from 0, such as [3,7,10-19]; null is all

wandb:
  artifact: auto # upload, reference, none; auto uploads a set of up to 2 GB, else refers to it

hydra:
  callbacks:
    results:
      _target_: calib.cli.build.ComparedSweep
  help:
    template: |-
      calib builds calibration sets for robot policies, and quantizes, evaluates and serves those policies.

        calib [KEY=VALUE...] [-m]                   build a set; -m sweeps over a,b,c
        calib list                                  describe the options of each group
        calib inspect SET [--json]                  summarise a set, a dataset or a checkpoint
        calib inspect SET SET... | SWEEP            compare sets
        calib verify SET                            check a set's or a compact policy's files
        calib convert SET OUT_DIR --format NAME     change the format
        calib merge SET... --output OUT_DIR         join sets
        calib push SET                              upload a set or a compact policy to W&B
        calib pull ENTITY/PROJECT/NAME:ALIAS DIR    download one from W&B
        calib quantize model.checkpoint=C ...       make a compact policy, with a report
        calib evaluate model.checkpoint=C ...       measure a policy, in a simulator or on a dataset
        calib serve model.checkpoint=C              answer a robot's client

      Examples: calib model=openvla dataset=libero_spatial sampler.frames=64
                calib model=CHECKPOINT_FOLDER dataset=DATA_FOLDER dry_run=true
      --config-dir DIR adds options of your own, and --version prints calib's version.
      The original script's flags (--vla_path, --dataset_name, ...) work too.

      Groups (GROUP=OPTION):

      $GROUPS
      Keys (KEY=VALUE). Add --help to any command to see those of its groups:

      $CONFIG
