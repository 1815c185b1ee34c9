# Each matrix's outputs stay what they were (GPTQ).
plugin: compensated
