# @package _global_
# Keyframe transitions with point clouds, for policies such as PerAct's baselines.
defaults:
  - override /format: safetensors
  - override /sampler: keyframe

model:
  plugin: bc_lang
  episode_length: 25 # keyframes over which the state's time value falls from 1 to -1
  text_encoder: timm/resnet50_clip.openai # a CLIP in OpenCLIP's or transformers' layout; null is none
