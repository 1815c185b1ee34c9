"""The built-in plugins. They register by entry point, as third-party ones do."""
