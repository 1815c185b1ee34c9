# pi0.5, from a LeRobot checkpoint or one of openpi's in PyTorch.
defaults: [smolvla]
plugin: pi05
checkpoint: lerobot/pi05_libero_finetuned_v044 # a folder, or a Hugging Face id
prompt_style: auto # current, or lerobot_0_4 as before LeRobot 0.5; auto goes by train_config.json
openpi_config: null # for openpi's checkpoints: the training config's name, such as pi05_libero
openpi: null # for openpi's checkpoints: your own config's values, such as {action_horizon:20}
