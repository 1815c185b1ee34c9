# @package _global_
# Keyframe transitions with point clouds, for policies such as PerAct's baselines.
defaults:
  - override /format: safetensors
  - override /sampler: keyframe

model:
  plugin: bc_lang
  episode_length: 25
  text_encoder: timm/resnet50_clip.openai # a CLIP in OpenCLIP's or transformers' layout; or null
