# pi0's prefix: cameras and the task.
defaults: [smolvla]
plugin: pi0
checkpoint: lerobot/pi0_libero_finetuned # a folder, or a Hugging Face id
prompt_style: auto # current, or lerobot_0_4 for that version's image padding; auto goes by the name
