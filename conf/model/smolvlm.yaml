# SmolVLM-256M: a small vision-language model that runs anywhere. Not a policy.
plugin: smolvlm
checkpoint: HuggingFaceTB/SmolVLM-256M-Instruct # a folder, or a Hugging Face id
revision: null # a branch, tag or commit on the hub; null is the latest
absent_cameras: null # those that the policy is to run without, such as [camera3]
adapter_base: null # the checkpoint that a PEFT adapter is applied to, if not the one that it names
lora_alpha: null # for LoRA among the weights, where no adapter_config.json gives it
ignore: null # [NAME,…]: tensors, modules or an adapter's file that take no part in the policy
