# SmolVLM-256M: a small vision-language model that runs anywhere. Not a policy.
plugin: smolvlm
checkpoint: HuggingFaceTB/SmolVLM-256M-Instruct
revision: null
