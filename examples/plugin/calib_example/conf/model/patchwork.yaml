# A toy policy: a Llama reads patches, task and state, and a linear head gives the actions.
plugin: patchwork
checkpoint: ??? # a folder, or a Hugging Face id
revision: null # a branch, tag or commit on the hub; null is the latest
