"""Reading other people's files safely: folders and hub repositories, JSON, tensors, caches."""
