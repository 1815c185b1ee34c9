"""Makes models smaller. `language` does it for a language model, through llama.cpp."""
