# EO-1, from a native or a LeRobot checkpoint.
plugin: eo1
checkpoint: IPEC-COMMUNITY/EO-1-3B
revision: null
base: null # for a LeRobot checkpoint's tokenizer; null is the model that it names
robot: null # which of the checkpoint's robots; null is the only one, or the dataset's namesake
layout: inference # inference, training
flow_time: null # null covers the denoising range
statistics: auto # auto, checkpoint, dataset
