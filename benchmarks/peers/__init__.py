"""Runs one policy in calib and in its peers, on the same frames, noise and threads. Linux only.

It prints a table of latency, error, memory and success, names each peer that could not be run, and
draws latency against success. The yardstick of every ratio and error is the original in
`load_policy`. The row `release` is the same at the last release, from this repository's history.

Each row has a process of its own, which only loads and acts. The rows take turns, so that all meet
the same load. The peers that take ONNX start from calib's graphs in float32, share its processor
and its loop, and are calibrated on the frames that `calib quantize` takes.

Some peers need an environment of their own:
  LEROBOT_PYTHON   an interpreter that has lerobot[smolvla]
  OPENVINO_PYTHON  an interpreter that has openvino, nncf and calib's dependencies
  VLA_LIBRARY      vla.cpp's libvla.so, with its Python bindings on PYTHONPATH

The output folder keeps the exports, the quantized peers, the answers and the episodes, so a second
run repeats only the timings. Delete a peer's folder there to make it again. Answers and episodes
are used again only while a row's actions for the first frame stay the same in every bit.
"""

import os

# Each of these libraries reports while it is imported. Every worker imports this package first.
os.environ |= {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",  # NNCF reports through OpenVINO's package, so it obeys too.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_ERROR_REPORTING": "false",
}
