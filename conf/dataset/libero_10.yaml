# LIBERO-10 (Long) as OpenVLA's RLDS. Downloaded unless dataset.path is given.
defaults: [libero_spatial]
name: libero_10_no_noops
aliases: {libero_10_no_noops: libero_10}
