"""What processors share: text, image grids, normalisation, LeRobot's files. None needs torch."""
