"""What the workers run: a module for each runtime, which only its own process imports."""
