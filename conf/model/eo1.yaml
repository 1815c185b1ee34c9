# EO-1, from a native or a LeRobot checkpoint.
plugin: eo1
checkpoint: IPEC-COMMUNITY/EO-1-3B
revision: null
base: null # for a LeRobot checkpoint's tokenizer; null is the model that it names
robot: null # needed when the checkpoint knows several
layout: inference # inference, training
flow_time: null # null covers the denoising range
statistics: auto # auto, checkpoint, dataset
