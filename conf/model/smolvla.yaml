# SmolVLA's prefix: cameras, task and state.
plugin: smolvla
checkpoint: null # null is lerobot/smolvla_libero for LIBERO data, else lerobot/smolvla_base
revision: null # a branch, tag or commit on the hub; null is the latest
num_steps: null # steps of the flow or of diffusion; null is as many as the checkpoint says
base: null # the backbone's config and tokenizer; null is the model that the checkpoint names
statistics: auto # checkpoint, dataset; auto is the checkpoint's, if it has any
absent_cameras: null # those that the policy is to run without, such as [camera3]
adapter_base: null # the checkpoint that a PEFT adapter is applied to, if not the one that it names
lora_alpha: null # for LoRA among the weights, where no adapter_config.json gives it
ignore: null # [NAME,…]: tensors, modules or an adapter's file that take no part in the policy
