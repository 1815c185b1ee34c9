"""What datasets, samplers, models and formats promise each other. See docs/architecture.md."""
