# LIBERO-Object as OpenVLA's RLDS. Downloaded unless dataset.path is given.
defaults: [libero_spatial]
name: libero_object_no_noops
aliases: {libero_object_no_noops: libero_object}
