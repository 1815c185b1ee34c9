"""The route from a set of embeddings to a GGUF file of the language model."""
