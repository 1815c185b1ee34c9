# One set spread over Ray workers (needs the ray extra).
plugin: ray
workers: null # how many; null is one per GPU, or else one per machine
address: null # null starts a local Ray; auto or HOST:PORT joins a cluster
