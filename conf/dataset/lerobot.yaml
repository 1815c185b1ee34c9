# A LeRobot dataset (v2.0, v2.1, v3.0), in a folder or on Hugging Face.
defaults: [auto]
plugin: lerobot
