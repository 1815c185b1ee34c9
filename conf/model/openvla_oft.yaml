# OpenVLA-OFT as deployed: the suite's own checkpoint, with the centre crop.
defaults: [openvla]
checkpoint: null # null is the released checkpoint of the chosen LIBERO suites
center_crop: true
