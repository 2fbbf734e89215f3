"""A CUDA card that is not there, played by fake CPU tensors."""
