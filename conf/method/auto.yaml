# Chooses action for a policy, and compensated for a set of embeddings.
plugin: auto
