# Any policy at model.checkpoint; the family is told from its files.
defaults: [_self_, shared/weights@_here_]
plugin: auto
checkpoint: null # a folder, a Hugging Face id, or wandb://ENTITY/PROJECT/NAME:ALIAS
revision: null # a branch, tag or commit on the hub; null is the latest
num_steps: null # the number of flow or diffusion steps; null is the checkpoint's, or what a quantized policy was made with
absent_cameras: null # the cameras that the policy is to run without, such as [camera3]
# The rest belong to some families only. Left null, each has its family's default.
base: null # the backbone's config and tokenizer, if not those that the checkpoint names
statistics: null # auto, checkpoint, dataset: whose statistics scale the state and actions
layout: null # OpenVLA: oft, autoregressive; EO-1 and RynnValue: inference, training
unnorm_key: null # OpenVLA: which of its statistics, when it has several
num_images: null # OpenVLA: cameras, 1 to 3; the default is 2 for OFT and 3 on ALOHA, else 1
chunk: null # OpenVLA: actions per answer; for OFT 8, or 25 on ALOHA and 5 on Bridge
center_crop: null # OpenVLA: the middle 90% of each image; by default for OFT and LIBERO fine-tunes
jpeg: null # OpenVLA: auto, true, false: compress a frame before resizing it
head: null # OFT: tokens, for a run that was trained without an action head
film: null # OFT: auto, true, false: refuse a checkpoint that is otherwise
diffusion: null # OFT: auto, true, false: refuse a checkpoint that is otherwise
diffusion_steps: null # OFT: another name for num_steps, which outranks it
diffusion_training_steps: null # OFT: those that the head was trained with; the default is 50
proprio: null # OpenVLA: auto, true, false: whether the state is given
robot: null # EO-1: which of its robots, when it has several
embodiment: null # GR00T: which of its robots, when it has several
base_model: null # GR00T: for a LeRobot checkpoint's sizes, if not its base_model_path
prompt_style: null # pi0, pi0.5: auto, current, lerobot_0_4
openpi_config: null # openpi's checkpoints: the name of the training config, such as pi05_libero
openpi: null # openpi's checkpoints: your own config's values, such as {action_horizon:20}
robot_description: null # RynnValue: such as "a Franka single-arm robot"
camera_description: null # RynnValue: such as "the main camera"
attention: null # RynnValue: auto, isolated, causal
history: null # RynnValue, in a set: frames, when a pick has one step
mismatch_rate: null # RynnValue, in a set: the share of training samples with another instruction
flow_time: null # EO-1, in a set: the action tokens' share of noise, 0 to 1
pad_tail: null # OpenVLA, in a set: true also uses an episode's last steps
