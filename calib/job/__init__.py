"""The main job: from settings to a finished set."""
