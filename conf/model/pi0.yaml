# pi0, from a LeRobot checkpoint or one of openpi's in PyTorch.
defaults: [smolvla]
plugin: pi0
checkpoint: lerobot/pi0_libero_finetuned # a folder, or a Hugging Face id
prompt_style: auto # current, or lerobot_0_4 as before LeRobot 0.5; auto goes by train_config.json
openpi_config: null # for openpi's checkpoints: the training config's name, such as pi0_libero
openpi: null # for openpi's checkpoints: your own config's values, such as {action_horizon:20}
