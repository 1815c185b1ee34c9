# Any dataset at dataset.path; the format is detected.
plugin: auto
path: null # a folder, or a Hugging Face id
revision: null
name: null # which of several datasets under path; also the key of a checkpoint's statistics
split: null # null is train, or the only one
cameras: null # a list in the model's order, or {model's key: dataset's camera}
state: null # one key, or several to join
action: null
instruction: null # for episodes that have none
fps: null
convention: null # what gripper and rotation values mean
orientation: auto # auto, stored, rotate_180, flip_vertical, mirror
chunk: null # actions per sample, for models whose checkpoint does not say
on_error: fail # fail, skip
