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

name: null # the start of the files' names; null is <model>_<dataset>_<sampler>, followed by any sampler.part
output_dir: null # where the set goes; null is outputs/<name>-<hash of the inputs and keys>
seed: 42 # for choosing the frames, and for any noise
content: embeddings # embeddings, which the language model receives; or observations, which are raw pictures, states and actions, need no weights and are stored as safetensors
targets_only: false # true gives the same samples without embeddings, and needs no weights
dry_run: false # true prints the plan and its size on disk; it downloads the data that planning reads, but no weights
overwrite: false # true replaces a different set of this name, or makes the same one again
device: auto # such as cpu or cuda:1; auto is a GPU that works (CUDA, then Apple's MPS), else the CPU
dtype: auto # bfloat16 or float32; auto is bfloat16 where the hardware has it
batch_size: auto # frames at a time; auto is 1 on a CPU, and on a GPU 16, halved whenever memory runs out

# The filters that every sampler takes, also one whose own file does not list them.
sampler:
  tasks: null # only these tasks: a text, a pattern such as '*drawer*', or a list; null is all
  exclude_tasks: null # tasks to leave out, written likewise; null is none
  only_episodes: null # only these episodes, counted from 0, such as [3,7,10-19]; null is all

wandb:
  artifact: auto # upload, reference or none; auto uploads a set of up to 2 GB, and logs a reference to a larger one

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
        calib verify SET                            check the files of a set or a quantized policy
        calib convert SET OUT_DIR --format NAME     change the format
        calib merge SET... --output OUT_DIR         join sets
        calib push SET                              upload a set or a quantized policy to W&B
        calib pull ENTITY/PROJECT/NAME:ALIAS DIR    download one from W&B
        calib quantize model.checkpoint=C ...       make a policy faster or smaller, with a report
        calib evaluate model.checkpoint=C ...       measure a policy, in a simulator or on a dataset
        calib serve model.checkpoint=C              answer a robot's client

      Examples: calib model=openvla dataset=libero_spatial sampler.frames=64
                calib model=CHECKPOINT_FOLDER dataset=DATA_FOLDER dry_run=true
      --config-dir DIR adds options of your own, and --version prints calib's version.
      The flags of ActQuant's script (--vla_path, --dataset_name, ...) work too.

      Groups (GROUP=OPTION):

      $GROUPS
      Keys (KEY=VALUE, or GROUP.KEY=VALUE). Add an option, such as model=groot, to see its own:

      $CONFIG
