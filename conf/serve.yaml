# calib serve model.checkpoint=outputs/policy
defaults:
  - common
  - _self_
  - model: auto

protocol: openpi # openpi (WebSocket), or openvla for the HTTP clients of OpenVLA and OFT
host: 127.0.0.1 # this machine only; 0.0.0.0 is every interface, and needs a key
port: 8000 # 0 takes any that is free
api_key: null # the key that clients must send; null is $CALIB_API_KEY, which is safer, or else none
allow_keyless: false # true listens beyond this machine without a key, for anyone who can reach it
allowed_hosts: null # other names by which clients reach a server that has no key, such as a proxy's
max_clients: 32 # how many may be connected at once; more get status 503
max_message_mb: 32 # the largest request; a larger one gets status 413, or its WebSocket is closed

cameras: null # {policy's camera: request's key}, where a slash steps into a nested map; null goes by name, then by role
state: null # the request's key for the state, or several to join; null is the usual ones
prompt_key: null # the request's key for the instruction; null is the protocol's
prompt: null # the instruction for requests that have none; one that has another under a usual key, such as task, is refused
keep_bars: false # true leaves the black bars of openpi's clients on, for a policy trained with them
allow_black_images: false # true takes an image of zeros for a scene, and not for a missing camera
actions_per_chunk: null # how many actions a reply has; null is all
convention: null # the robot's gripper values, such as libero; as_trained converts nothing
metadata: null # added to openpi's greeting, such as ALOHA's {reset_pose: [six angles]}

record: null # a folder for what the robot saw, which calib quantize takes as dataset.path
idle_seconds: 10 # a longer wait for a client's next request ends its recorded episode

seed: 0 # for the policy's noise; each WebSocket has a generator of its own, and HTTP clients share one
device: auto # such as cpu or cuda:1; auto is a GPU that works (CUDA, then Apple's MPS), else the CPU, where an ONNX policy always runs
dtype: auto # bfloat16 or float32, in PyTorch; auto is bfloat16 where the hardware has it
unpack: false # true expands a compact policy's matrices once, for the original's speed and memory
name: null # the name of the W&B run; null is server

hydra:
  callbacks:
    results:
      _target_: calib.cli.serve.KeylessSweep
  help:
    template: |-
      calib serve: answer a robot's existing client with any policy.

        calib serve model.checkpoint=C                             for openpi's clients
        calib serve model.checkpoint=C protocol=openvla port=8777  for OpenVLA's and OFT's
        calib serve model.checkpoint=C record=DIR                  and keep what the robot saw

      Groups (GROUP=OPTION):

      $GROUPS
      Keys (KEY=VALUE, or GROUP.KEY=VALUE). docs/serving.md describes the requests and replies:

      $CONFIG
