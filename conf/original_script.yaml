# The options that the original script's flags stand for. calib/cli/original.py reads this.
model: openvla
dataset_name: libero_spatial_no_noops # when the flag is not given
datasets: # the first pattern that matches --dataset_name
  libero_spatial_no_noops: libero_spatial
  libero_object_no_noops: libero_object
  libero_goal_no_noops: libero_goal
  libero_10_no_noops: libero_10
  libero_4_task_suites_no_noops: libero_spatial
  bridge_orig: bridge_orig
  bridge_dataset: bridge_orig
  fractal20220817_data: fractal
  droid: droid
  aloha1_*: aloha
  "*": rlds
