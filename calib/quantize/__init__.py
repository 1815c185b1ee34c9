"""From a set to a quantized GGUF file. It reads sets and uses the model contract, nothing else."""
