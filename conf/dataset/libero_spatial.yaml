# LIBERO-Spatial as OpenVLA's RLDS. Downloaded unless dataset.path is given.
defaults: [rlds]
path: openvla/modified_libero_rlds
name: libero_spatial_no_noops
convention: libero
chunk: 8
aliases: {libero_spatial_no_noops: libero_spatial}
