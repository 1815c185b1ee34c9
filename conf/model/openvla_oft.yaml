# OpenVLA-OFT as deployed: the suite's own checkpoint, with the centre crop.
defaults: [openvla]
checkpoint: null # a folder, or a Hugging Face id; null is the released one of the LIBERO suites
center_crop: true # keeps the middle 90% of each image's area
