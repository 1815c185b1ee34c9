# Any dataset at dataset.path; the format is detected.
plugin: auto
path: null # a folder, or a Hugging Face id
revision: null # a branch, tag or commit on the hub; null is the latest of the format's version
name: null # which of several datasets under path, and the name of OpenVLA's statistics for it; null is the only one
split: null # which split; null is train, or the only one
cameras: null # a list in the model's order, or {model's key: dataset's camera}; null goes by name, then role
state: null # the stored key of the state, or several to join; null is the format's usual one
action: null # the stored key of the action, or several to join; null is the format's usual one
column_order: auto # auto is the checkpoint's order, by name; or stored, or the names in the policy's order
instruction: null # a text for steps that have none; null leaves them out
fps: null # steps a second; null is what the files say
convention: null # what the state and the action mean, such as libero (docs/datasets.md); null is what the format implies
orientation: auto # how to turn the frames: stored, rotate_180, flip_vertical or mirror; auto follows the convention
bgr: null # true, or a list of cameras, swaps red and blue; false says they are RGB; null warns of known BGR sets
chunk: null # actions in a sample, for OpenVLA; null is the model's default
on_error: fail # what a damaged episode does: fail, or skip, which leaves it out and records that
