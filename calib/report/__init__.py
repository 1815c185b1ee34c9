"""Self-contained HTML pages about a set or a quantized model."""
