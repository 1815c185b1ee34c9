# One set spread over Ray workers (needs the ray extra).
plugin: ray
workers: null # how many, up to what the cluster has at the start; null is one for each GPU, or else for each machine
address: null # null starts a local Ray; auto or HOST:PORT joins a cluster
