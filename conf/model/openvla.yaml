# The original script's layout: two cameras and a chunk of zeroed action tokens.
defaults: [_self_, shared/weights@_here_]
plugin: openvla
checkpoint: openvla/openvla-7b # a folder, or a Hugging Face id
revision: null # a branch, tag or commit on the hub; null is the latest
num_steps: null # steps of a diffusion head; null is as many as in training
layout: oft # oft: zeroed action tokens that see each other; autoregressive: real tokens, causal
num_images: 2 # cameras, 1 to 3: the main one, then the wrists
chunk: null # actions per sample; null is the preset's, the head's or 8; 1 if autoregressive
center_crop: auto # true keeps the middle 90% of each image's area; auto does for LIBERO fine-tunes
jpeg: auto # true, false: compress a frame before resizing it; auto is true with FiLM or diffusion
pad_tail: false # true also uses an episode's last steps, by padding their chunks
proprio: auto # true, false: a token for the state; auto is true if the checkpoint has a projector
statistics: auto # checkpoint, dataset; auto is the checkpoint's, if it has any for this dataset
unnorm_key: null # which of the checkpoint's statistics; null is the dataset's namesake
film: auto # true, false: refuse a checkpoint that is otherwise; auto goes by its files
diffusion: auto # true, false: refuse a checkpoint that is otherwise; auto goes by its files
diffusion_steps: null # another name for num_steps, which outranks it
diffusion_training_steps: null # those that the head was trained with; null is OFT's 50
head: auto # tokens is for an OFT run that was trained without an action head
absent_cameras: null # cameras to run without; refused, since this family needs all of its own
