# EO-1, from a native or a LeRobot checkpoint.
plugin: eo1
checkpoint: IPEC-COMMUNITY/EO-1-3B # a folder, or a Hugging Face id
revision: null # a branch, tag or commit on the hub; null is the latest
num_steps: null # steps of the flow or of diffusion; null is as many as the checkpoint says
base: null # for a LeRobot checkpoint's tokenizer; null is the model that it names
robot: null # which of the checkpoint's robots; null is the only one, or the dataset's namesake
layout: inference # inference, training: whose prompt and resizing
flow_time: null # the action rows' share of noise, 0 to 1; null draws one for each sample
statistics: auto # checkpoint, dataset; auto is the checkpoint's, if it has any
absent_cameras: null # cameras to run without; refused, since this family needs all of its own
adapter_base: null # the checkpoint that a PEFT adapter is applied to, if not the one that it names
lora_alpha: null # for LoRA among the weights, where no adapter_config.json gives it
ignore: null # [NAME,…]: tensors, modules or an adapter's file that take no part in the policy
