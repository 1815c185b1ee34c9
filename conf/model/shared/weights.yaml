# The keys for adapters and left-over tensors, which every policy has.
adapter_base: null # the checkpoint that a PEFT adapter is applied to, if not the one that it names
lora_alpha: null # for LoRA among the weights, where no adapter_config.json gives it
ignore: null # [NAME,…]: tensors, modules or an adapter's file that take no part in the policy
