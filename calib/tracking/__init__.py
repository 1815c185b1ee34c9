"""Weights & Biases. The client is imported only when it is about to be used."""
