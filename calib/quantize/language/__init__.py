"""From a set of embeddings to a GGUF file of the language model, through `LanguageModel`.

`pipeline` alone reads the settings, and hands each step the values that it needs.
"""
