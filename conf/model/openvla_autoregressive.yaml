# Plain OpenVLA: one camera, real action tokens, causal attention.
defaults: [openvla]
layout: autoregressive
num_images: 1
proprio: false
