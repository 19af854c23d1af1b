"""A transform takes a checkpoint and returns another. It is lazy: it reads no tensor data and writes nothing."""
