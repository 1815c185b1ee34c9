# An ALOHA recording in OpenVLA-OFT's RLDS layout, at dataset.path.
defaults: [rlds]
name: aloha1_*
state: observation/state
action: action
convention: aloha
chunk: 25
