# LIBERO-Goal as OpenVLA's RLDS. Downloaded unless dataset.path is given.
defaults: [libero_spatial]
name: libero_goal_no_noops
aliases: {libero_goal_no_noops: libero_goal}
