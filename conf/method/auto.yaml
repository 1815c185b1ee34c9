# action, or compensated for a set of embeddings.
plugin: auto
