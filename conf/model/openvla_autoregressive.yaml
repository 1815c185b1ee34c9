# Plain OpenVLA: one camera, real action tokens, causal attention.
defaults: [openvla]
layout: autoregressive # real action tokens, causal; oft: zeroed action tokens that see each other
num_images: 1 # cameras, 1 to 3: the main one, then the wrists
proprio: false # plain OpenVLA reads no state
