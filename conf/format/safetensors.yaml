# Shards that hold any arrays, in the types they were computed in.
plugin: safetensors
