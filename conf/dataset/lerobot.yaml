# A LeRobot dataset (v2.0, v2.1, v3.0), in a folder or on Hugging Face.
defaults: [auto]
plugin: lerobot
instruction_key: null # the column of the instruction, with task numbers or text; null is task_index, or a native GR00T's annotation
