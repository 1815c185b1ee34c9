"""Makes policies smaller, by one of two routes.

`policy` rounds a whole policy on a set of observations. `language` makes a GGUF file of the
language model from a set of embeddings. Both use `ggml` and the other modules of this package.
"""
