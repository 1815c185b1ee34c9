# BridgeData V2 in RLDS, at dataset.path.
defaults: [rlds]
name: bridge_orig
state: observation/state
action: action
convention: bridge
chunk: 5
aliases: {bridge_orig: bridge_dataset}
