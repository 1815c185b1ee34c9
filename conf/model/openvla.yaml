# The original script's layout: two cameras and a chunk of zeroed action rows.
plugin: openvla
checkpoint: openvla/openvla-7b
revision: null
layout: oft # oft, autoregressive
num_images: 2
chunk: null # null is the dataset preset's, or 8
center_crop: false
pad_tail: false # also use an episode's last steps, by padding their chunks
proprio: auto # auto, true, false
statistics: auto # auto, checkpoint, dataset
unnorm_key: null # which of the checkpoint's statistics; null is the dataset's name, or the only one
