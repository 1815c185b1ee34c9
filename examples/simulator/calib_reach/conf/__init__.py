"""The YAML files that calib adds to its own."""
