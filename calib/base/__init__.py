"""What every layer uses: errors, warnings, options, limits, the registry, device and terminal."""
