# Any dataset at dataset.path; the format is detected.
plugin: auto
path: null # a folder, or a Hugging Face id; null is none
revision: null # a branch, tag or commit on the hub; null is the latest of the format's version
name: null # which of several under path, and the key of a checkpoint's statistics; null is the only one
split: null # which split; null is train, or the only one
cameras: null # a list in the model's order, or {model's key: dataset's camera}; null goes by name, then role
state: null # the stored key of the state, or several to join; null is the format's usual one
action: null # the same for the action; null likewise
column_order: auto # auto is the checkpoint's order, by name; or stored, or the names in the policy's order
instruction: null # a text for episodes that have none; null leaves them out
fps: null # steps a second; null is what the files say
convention: null # what gripper and rotation values mean, such as libero; null is what the format implies
orientation: auto # stored, rotate_180, flip_vertical, mirror; auto is as the convention says
bgr: null # true, or a list of cameras, swaps red and blue; false says they are RGB; null warns of known BGR sets
chunk: null # actions per sample, for models whose checkpoint does not say; null is the model's default
on_error: fail # what a damaged episode does: fail, or skip, which leaves it out and records that
