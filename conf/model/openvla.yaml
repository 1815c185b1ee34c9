# OpenVLA in the layout of ActQuant's script: two cameras and zeroed action tokens.
defaults: [_self_, shared/weights@_here_]
plugin: openvla
checkpoint: openvla/openvla-7b # a folder, or a Hugging Face id
revision: null # a branch, tag or commit on the hub; null is the latest
num_steps: null # the number of diffusion steps; null is as many as in training, which is also the most
layout: oft # oft: zeroed action tokens that see each other; autoregressive: real tokens, causal
num_images: 2 # cameras, 1 to 3: the main one, then the wrists
chunk: null # actions per sample; null is the preset's, the head's or 8; 1 if autoregressive
center_crop: auto # true keeps the middle 90% of each image's area; auto does for LIBERO fine-tunes
jpeg: auto # true, false: compress a frame before resizing it; auto is true with FiLM or diffusion
pad_tail: false # in a set: true also uses an episode's last steps, by repeating the last action
proprio: auto # true, false: a token for the state; auto is true if the checkpoint has a projector
statistics: auto # whose statistics scale the state and actions: checkpoint, or dataset, over all its splits; auto is the checkpoint's, if it has any for this dataset
unnorm_key: null # which of the checkpoint's statistics; null is the dataset's namesake, with or without _no_noops
film: auto # true or false refuses a checkpoint that is otherwise; auto goes by its files
diffusion: auto # true or false refuses a checkpoint that is otherwise; auto goes by its files
diffusion_steps: null # another name for num_steps, which outranks it
diffusion_training_steps: null # the steps that the diffusion head was trained with; null is OFT's 50
head: auto # tokens is for an OFT run that was trained without an action head
absent_cameras: null # cameras to run without; refused, since this family needs all of its own
